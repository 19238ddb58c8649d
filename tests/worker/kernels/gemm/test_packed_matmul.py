from dataclasses import replace

import pytest
import torch

from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.packed import Packing
from headrace.worker.kernels.gemm import packed_matmul
from headrace.worker.kernels.gemm.matvec import Matvec, default_schedule
from headrace.worker.loading.allocate import weight_bytes
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.loading.random_weights import random_weights
from headrace.worker.model.weights import Linear
from tests import packers
from tests.checkpoints import tiny_checkpoint
from tests.worker.kernels.twins import (
    PACKINGS,
    ROUNDING,
    assert_rows_close,
    poison,
    random,
    random_norm,
    random_quantized,
)


def check(device, packing, tokens, outputs, inputs):
    quantized = random_quantized(device, packing, outputs, inputs)
    x, bias = random(device, tokens, inputs, scale=3), random(device, outputs)
    meant = quantized.dense().bfloat16().float()  # as they are widened
    product, packed = x.float() @ meant.T, quantized.packed()
    assert_rows_close(packed_matmul.linear(x, Linear(packed, bias)), product + bias)

    residual, (first, second) = (
        random(device, tokens, outputs),
        poison(device, 2, tokens + 2, outputs),
    )
    for out in (first, second):
        out[1:-1] = residual
        packed_matmul.linear(x, Linear(packed, bias, 0.22), out[1:-1])
    assert_rows_close(first[1:-1], residual + 0.22 * (product + bias))
    assert first[[0, -1]].isnan().all()
    assert torch.equal(first[1:-1], second[1:-1])


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_widening_is_exact(device, packing):
    quantized = random_quantized(device, packing, 45, 32 * 10)
    widened = packed_matmul.widened(quantized.packed(), torch.float32)
    assert torch.equal(widened, quantized.dense())


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_odd_sizes(device, packing):
    for tokens, inputs in [(1, 32 * 9), (17, 32 * 28), (33, 64), (131, 32 * 6), (257, 32 * 2)]:
        check(device, packing, tokens, 70, inputs)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("packing", [PACKINGS[0], Packing(4, 128)], ids=str)
@pytest.mark.parametrize("tokens", [256, 2048])
def test_full_sizes(device, packing, tokens):
    check(device, packing, tokens, 2560, 9728)


@pytest.mark.hopper
def test_a_layer_stays_packed_from_its_file_to_its_products(device, tmp_path, monkeypatch):
    shape = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 1}
    folder = tiny_checkpoint(tmp_path, "qwen2", **shape)
    packers.autogptq(folder, 4, act_order=True)
    spec, loaded = read_spec(folder), []
    for keeps_packed, dtype in [(False, torch.float32), (True, torch.bfloat16)]:
        monkeypatch.setattr(device, "keeps_packed", keeps_packed)
        loaded.append(load_weights(Checkpoint(folder), spec, device, dtype))
    held = loaded[1].step_bytes() + loaded[1].embedding.nbytes
    assert held == weight_bytes(spec, device, torch.bfloat16)

    def outputs(ops, layer, x):
        residual = torch.zeros_like(x)
        ops.linear_add(x, layer.mixer.out, residual)
        qkv = ops.norm_linear(x, layer.mixer.norm, layer.mixer.qkv)
        return residual, qkv, ops.norm_glu(x, layer.mlp.norm, layer.mlp.gate_up)

    matvecs = [Matvec(each, 8, default_schedule(each, 8), 2) for each in spec.distinct_products[:3]]
    for x in (random(device, 3, 128), random(device, 20, 128)):
        exact = outputs(PlainOps(), loaded[0].layers[0], x.float())
        for ours, expected in zip(
            outputs(CudaOps(matvecs), loaded[1].layers[0], x), exact, strict=True
        ):
            # The checkpoint's norms and scales are rounded too, and SwiGLU multiplies two errors.
            assert_rows_close(ours, expected, tolerance=2 * ROUNDING)


@pytest.mark.parametrize("packing", [None, Packing(4, 32), Packing(8, floating=True)], ids=str)
def test_every_general_product_adds_its_bias(device, packing):
    def linears(outputs, inputs):
        quantized = random_quantized(device, packing or Packing(8), outputs, inputs)
        dense, bias = quantized.dense().bfloat16(), random(device, outputs, scale=100)
        ours = Linear(quantized.packed() if packing else dense, bias)
        return ours, Linear(dense.float(), bias.float())

    (gate_up, exact_gate_up), (down, exact_down) = linears(256, 128), linears(128, 128)
    x, norm = random(device, 70, 128), random_norm(device, 128)
    ours, expected = torch.zeros_like(x), torch.zeros_like(x).float()
    CudaOps([], fp8_cores=True).linear_add(x, down, ours)
    PlainOps().linear_add(x.float(), exact_down, expected)
    assert_rows_close(expected, x.float() @ exact_down.dense.T + exact_down.bias)
    assert_rows_close(ours, expected)
    activated = CudaOps([], fp8_cores=True).norm_glu(x, norm, gate_up)
    assert_rows_close(activated, PlainOps().norm_glu(x.float(), norm, exact_gate_up))


@pytest.mark.parametrize(
    "packing", [Packing(8), Packing(4, 32), Packing(3, 64), Packing(8, 128, floating=True)], ids=str
)
def test_random_weights_are_as_large_packed_as_dense(device, tmp_path, monkeypatch, packing):
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    spec = replace(read_spec(tiny_checkpoint(tmp_path, **shape)), packing=packing)
    monkeypatch.setattr(device, "keeps_packed", True)
    weights = random_weights(spec, device, torch.bfloat16)
    packed = weights.layers[0].mlp.down.weight
    deviation, mean = torch.std_mean(packed_matmul.widened(packed, torch.bfloat16).float())
    dense = random_weights(replace(spec, packing=None), device, torch.bfloat16)
    expected = dense.layers[0].mlp.down.weight.float().std().item()
    assert deviation.item() == pytest.approx(expected, rel=0.1)
    assert abs(mean) < deviation / 20
    assert not packing.fp8 or packed.block_scales is not None
