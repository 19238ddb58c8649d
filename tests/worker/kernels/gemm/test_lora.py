import numpy as np
import pytest
import torch

from headrace.worker.backends.cuda.lora import CudaLora
from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.plain.lora import PlainLora
from headrace.worker.backends.plain.ops import PlainOps, glu
from headrace.worker.base.packed import Packing
from headrace.worker.kernels.gemm.lora import low_rank_glu
from headrace.worker.kernels.gemm.matvec import LoraMatvec, Schedule, default_schedule
from headrace.worker.model.adapters import SLAB, Routes, Stack
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear
from tests.worker.kernels.twins import (
    ROUNDING,
    assert_rows_close,
    random,
    random_quantized,
    random_residual,
    residual_norm,
)

USED = [1, 2, 0, 1]  # slabs, by slot
# Beside the usual roundings there is that of A x, and of the product before it is added to.
TOLERANCE = ROUNDING * 5 / 3


def random_stack(device, product):
    """What a slot does not use is NaN, so that reading it shows."""
    stack = Stack.empty(product, len(USED), 2 * SLAB, torch.bfloat16, device.torch)
    stack.a.copy_(random(device, *stack.a.shape, scale=product.inputs**-0.5))
    stack.b.copy_(random(device, *stack.b.shape, scale=SLAB**-0.5))
    for slot, used in enumerate(USED):
        stack.used[slot], stack.a[slot, used:], stack.b[slot, used:] = used, torch.nan, torch.nan
    return stack


def even_out_rows(quantized):
    """A GLU of very unlike rows has lone outliers, which are judged by themselves. Where one is
    from a sum that nearly cancels, rounding the inputs to bfloat16 alone exceeds the tolerance.
    Powers of two keep the scales representable, and still unlike their neighbours."""
    quantized.scales.div_(2 ** quantized.dense().norm(dim=1, keepdim=True).log2().round())


def check(device, product, matvecs, batches):
    if product.packing:
        quantized = random_quantized(device, product.packing, product.outputs, product.inputs)
        if product.epilogue is Epilogue.GLU:
            even_out_rows(quantized)
        weight, meant = quantized.packed(), quantized.dense()
    else:
        weight = meant = random(device, product.outputs, product.inputs, scale=product.inputs**-0.5)
    bias = random(device, product.outputs) if product.bias else None
    served = Linear(weight, bias, product.scale)
    exact = Linear(meant.float(), None if bias is None else bias.float(), product.scale)
    norm, stack = residual_norm(device, product.inputs), random_stack(device, product)
    routes = Routes(device, len(USED), max(map(len, batches)))
    ours, twin = CudaLora(CudaOps([]), routes, matvecs), PlainLora(PlainOps(), routes)

    def apply(ops, x, linear, residual):
        if product.epilogue is Epilogue.ADD:
            ops.linear_add(x, linear, stack, residual := residual.to(x.dtype, copy=True))
            return residual
        method = ops.norm_glu if product.epilogue is Epilogue.GLU else ops.norm_linear
        return method(x, norm, linear, stack)

    for slots in batches:
        routes.stage(np.array(slots, np.int32))
        x = random_residual(device, len(slots), product.inputs)
        x = random(device, *x.shape) if product.epilogue is Epilogue.ADD else x
        residual = random(device, len(slots), product.outputs)
        actual = apply(ours, x, served, residual)
        assert_rows_close(actual, apply(twin, x.float(), exact, residual), TOLERANCE)
        if device.torch.type == "cuda":  # the emulator has no races to find
            assert all(torch.equal(apply(ours, x, served, residual), actual) for _ in range(50))


def stacked(epilogue, parts, inputs, **options):
    return Product("lora", epilogue, sum(parts), inputs, 1e-6, stacked=parts, **options)


def few(tokens):
    """Mixed, with one adapter, with none, with others in the same places, and one for all."""
    mixed = [1, -1, 0, 3, 2, 1, 1, 0, 0, -1, 3, 1, 0, 2, 3, 1][:tokens]
    return [mixed, [1], [-1, 2], mixed[::-1][: tokens - 3], [3] * (tokens - 1)]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("product", "tokens", "split"),
    [
        (stacked(Epilogue.STORE, (67, 30, 5, 44), 32 * 43, bias=True), 8, 1),
        (stacked(Epilogue.GLU, (77, 77), 32 * 19), 16, 2),
        (stacked(Epilogue.ADD, (74,), 32 * 44, packing=Packing(4, 128), scale=0.3), 16, 1),
    ],
    ids=["store", "glu", "packed-add"],
)
def test_inside_the_gemv(device, product, tokens, split):
    matvec = LoraMatvec(product, tokens, Schedule(split, 2), sm_count=18, slabs=2)
    check(device, product, [matvec], few(tokens))


@pytest.mark.parametrize(
    "product",
    [
        stacked(Epilogue.GLU, (70, 70), 96),
        stacked(Epilogue.STORE, (120, 3, 21), 72),
        stacked(Epilogue.ADD, (40,), 1100, scale=0.3),
    ],
    ids=["glu", "store", "add"],
)
def test_the_segmented_gemm(device, product):
    long = [1] * 66 if product.epilogue is Epilogue.ADD else []
    check(device, product, [], [[0, -1, 1, 2, *long, 0]])


def test_cleared_routes_leave_the_plain_glu(device):
    """Graphs are captured so, and what they write to the reserved block must be finite."""
    product, routes = stacked(Epilogue.GLU, (70, 70), 96), Routes(device, len(USED), 200)
    x, gate_up = random(device, 67, 96), random(device, 67, 140)
    actual = low_rank_glu(x, random_stack(device, product), routes, gate_up, product.glu)
    assert_rows_close(actual, glu(gate_up.float(), product.glu), ROUNDING)


@pytest.mark.needs_gpu
@pytest.mark.hopper
@pytest.mark.parametrize("packing", [None, Packing(8, floating=True), Packing(4, 128)], ids=str)
@pytest.mark.parametrize(
    ("epilogue", "parts", "inputs"),
    [
        (Epilogue.STORE, (4096, 1024, 1024), 2560),
        (Epilogue.STORE, (2048, 1024, 1024), 1024),
        (Epilogue.GLU, (9728, 9728), 2560),
        (Epilogue.GLU, (12288, 12288), 4096),
        (Epilogue.GLU, (25600, 25600), 5120),  # more blocks than the card holds at once
        (Epilogue.ADD, (2560,), 9728),
    ],
)
def test_full_sizes(device, epilogue, parts, inputs, packing):
    product = stacked(epilogue, parts, inputs, packing=packing)
    matvecs = [
        LoraMatvec(product, tokens, default_schedule(product, tokens), device.sm_count, slabs=2)
        for tokens in (8, 16)
    ]
    many = np.random.default_rng(0).integers(-1, len(USED), 1500).tolist()
    check(device, product, matvecs, [*few(8), *few(16), many[:40], many])
