import pytest
import torch

from headrace.worker.base.packed import Packing
from headrace.worker.kernels.gemm.matvec import (
    TOKEN_SIZES,
    Matvec,
    Schedule,
    default_schedule,
    splits_that_fit,
)
from headrace.worker.model.specs import GEGLU, Epilogue, Glu, Product
from headrace.worker.model.weights import Linear, Norm
from tests.worker.kernels.twins import (
    PACKINGS,
    assert_rows_close,
    check_product,
    poison,
    random,
    random_quantized,
)

pytestmark = pytest.mark.hopper


def check(device, product, most_tokens, schedule, sm_count, batches):
    check_product(device, Matvec(product, most_tokens, schedule, sm_count), product, batches)


@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs", "bias", "tokens", "split", "stage_units"),
    [
        (Epilogue.STORE, 214, 32 * 41, True, 8, 1, 4),
        (Epilogue.STORE, 70, 32 * 19, False, 16, 2, 1),
        (Epilogue.GLU, 2 * 173, 32 * 25, True, 16, 1, 2),
        (Epilogue.GLU, 2 * 77, 32 * 35, False, 8, 4, 1),
        (Epilogue.ADD, 130, 32 * 67, True, 16, 8, 2),
        (Epilogue.ADD, 70, 32 * 171, False, 16, 1, 3),
        (Epilogue.ADD, 46, 32 * 331, False, 8, 2, 4),
        (Epilogue.ADD, 58, 32, False, 8, 1, 1),
        (Epilogue.LOGITS, 1002, 32 * 17, False, 8, 2, 8),
    ],
)
def test_odd_sizes(device, epilogue, outputs, inputs, bias, tokens, split, stage_units):
    scale = 0.22 if epilogue in (Epilogue.ADD, Epilogue.LOGITS) else 1.0
    product = Product("odd", epilogue, outputs, inputs, 1e-6, bias, scale=scale)
    schedule = Schedule(split, stage_units)
    check(device, product, tokens, schedule, sm_count=3, batches=[1, tokens - 3, tokens])


@pytest.mark.parametrize(
    ("packing", "epilogue", "outputs", "inputs", "tokens", "split", "stage_units"),
    [
        (Packing(8, floating=True), Epilogue.STORE, 214, 32 * 19, 8, 2, 5),
        (Packing(8, 128, floating=True), Epilogue.ADD, 46, 32 * 171, 16, 1, 2),
        (Packing(8), Epilogue.GLU, 2 * 77, 32 * 35, 16, 2, 5),
        (Packing(8, 64), Epilogue.ADD, 130, 32 * 67, 8, 8, 1),
        (Packing(4, 128), Epilogue.GLU, 2 * 373, 32 * 26, 8, 1, 5),
        (Packing(4, 128), Epilogue.ADD, 70, 32 * 331, 16, 2, 5),
        (Packing(4, 32), Epilogue.STORE, 150, 32 * 41, 16, 2, 5),
        (Packing(3, 64), Epilogue.GLU, 2 * 61, 32 * 36, 8, 2, 5),
        (Packing(3, 128), Epilogue.ADD, 58, 32 * 164, 8, 1, 1),
        (Packing(2, 128), Epilogue.ADD, 260, 32 * 44, 8, 1, 5),
        (Packing(2, 256), Epilogue.STORE, 102, 32 * 38, 8, 4, 3),
    ],
    ids=str,
)
def test_packed_weights(device, packing, epilogue, outputs, inputs, tokens, split, stage_units):
    product = Product("odd", epilogue, outputs, inputs, 1e-6, epilogue is Epilogue.STORE, packing)
    assert split in splits_that_fit(product, tokens)
    check(device, product, tokens, Schedule(split, stage_units), sm_count=3, batches=[1, tokens])


@pytest.mark.parametrize(
    ("epilogue", "options"),
    [
        (Epilogue.GLU, {"glu": GEGLU}),
        (Epilogue.GLU, {"glu": Glu(1.702, up_offset=1, limit=1.5)}),
        (Epilogue.LOGITS, {"cap": 2.0, "scale": 1.5}),
    ],
    ids=["gelu", "clamped", "capped"],
)
def test_other_epilogues(device, epilogue, options):
    product = Product("other", epilogue, 200, 96, 1e-6, **options)
    check_product(device, Matvec(product, 8, default_schedule(product, 8), 2), product, [3])


def test_fp8_scales_keep_all_their_bits(device):
    """Rounded to BF16, this scale would make every output 0.4% too small."""
    product = Product(
        "exact", Epilogue.LOGITS, 32, 256, 0.0, packing=Packing(8, 128, floating=True)
    )
    quantized = random_quantized(device, product.packing, 32, 256)
    quantized.scales.fill_(1.0039)
    x = random(device, 2, 256).sign()
    out = Matvec(product, 8, Schedule(1, 1), sm_count=3)(
        x,
        Norm(x[0].abs(), 0),
        Linear(quantized.packed()),
        poison(device, 2, 32, dtype=torch.float32),
    )
    assert_rows_close(out, x.float() @ quantized.dense().T, tolerance=1e-4)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("packing", [None, *PACKINGS], ids=str)
@pytest.mark.parametrize("tokens", TOKEN_SIZES)
@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs"),
    [
        (Epilogue.STORE, 6144, 2560),
        (Epilogue.GLU, 24576, 4096),
        (Epilogue.ADD, 2560, 9728),
        (Epilogue.LOGITS, 151936, 1024),
    ],
)
def test_full_sizes(device, epilogue, outputs, inputs, tokens, packing):
    product = Product("full", epilogue, outputs, inputs, 1e-6, packing=packing)
    schedule = default_schedule(product, tokens)
    check(device, product, tokens, schedule, device.sm_count, batches=[1, tokens])


@pytest.mark.parametrize(
    ("outputs", "inputs", "packing"),
    [
        (64, 48, None),
        (63, 64, None),
        (64, 1 << 20, None),
        (64, 576, Packing(3, 64)),
        (64, 576, Packing(4, 96)),
    ],
)
def test_a_shape_that_is_not_covered_gets_no_schedule(outputs, inputs, packing):
    product = Product("other", Epilogue.STORE, outputs, inputs, 1e-6, packing=packing)
    assert default_schedule(product, 8) is None
