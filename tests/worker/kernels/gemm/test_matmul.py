import pytest

from headrace.worker.base.packed import Packing
from headrace.worker.kernels.gemm.matmul import (
    Matmul,
    Tiling,
    beats_cublas,
    fitted_tilings,
    invariant_tilings,
    short_tiling,
)
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Norm
from tests.worker.kernels.twins import check_product, poison

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs", "tiling", "batches"),
    [
        (Epilogue.STORE, 136, 64 * 3, Tiling(128, 40), [17, 150]),
        (Epilogue.STORE, 24, 64, Tiling(64, 16), [64 * 13 + 5]),
        (Epilogue.STORE, 56, 64 * 19, Tiling(16, 48, 2), [9, 16]),
        (Epilogue.STORE, 104, 64 * 21, Tiling(16, 48), [11]),  # a fourth block fills the cluster
        (Epilogue.GLU, 2 * 176, 64 * 7, Tiling(128, 152), [130]),
        (Epilogue.ADD, 104, 64 * 5, Tiling(64, 40, 2), [19, 70]),
        (Epilogue.ADD, 264, 64 * 8, Tiling(128, 256, 2, direct=True), [33]),
        (Epilogue.ADD, 56, 64 * 5, Tiling(192, 24, 4, direct=True), [129, 200]),
        (Epilogue.ADD, 56, 64, Tiling(16, 24, 2, direct=True), [13]),
    ],
)
def test_odd_sizes(device, epilogue, outputs, inputs, tiling, batches):
    scale = 0.22 if epilogue is Epilogue.ADD else 1.0
    product = Product("odd", epilogue, outputs, inputs, 1e-6, tiling.columns != 256, scale=scale)
    check_product(device, Matmul(product, [tiling], sm_count=3), product, batches)


@pytest.mark.needs_gpu
@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs"),
    [
        (Epilogue.STORE, 6144, 2560),
        (Epilogue.STORE, 5120, 2880),
        (Epilogue.STORE, 12352, 2560),
        (Epilogue.GLU, 19456, 2560),
        (Epilogue.GLU, 24576, 4096),
        (Epilogue.ADD, 2560, 9728),
        (Epilogue.ADD, 4096, 12288),
    ],
)
def test_full_sizes(device, epilogue, outputs, inputs):
    product = Product("full", epilogue, outputs, inputs, 1e-6)
    matmul = Matmul(product, fitted_tilings(product, device.sm_count), device.sm_count)
    check_product(device, matmul, product, [17, 64, 96, 192, 256, 512, 640, 1025, 3333, 8192])
    short = Matmul(product, [short_tiling(product, device.sm_count)], device.sm_count)
    check_product(device, short, product, [9, 16])


def test_a_part_past_the_edge_reads_nothing_behind_the_norm(device):
    product = Product("gate_up", Epilogue.GLU, 2 * 56, 64 * 3, 1e-6, bias=True)
    matmul = Matmul(product, [Tiling(64, 8, 2)], sm_count=3)

    def with_poison_behind(x, norm, linear, out):
        weight = poison(device, 2, product.inputs)[0].copy_(norm.weight)
        matmul(x, Norm(weight, norm.eps), linear, out)

    check_product(device, with_poison_behind, product, [63, 64])


@pytest.mark.parametrize("steps", [9, 10])
def test_the_compiler_lets_products_overlap(steps, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    Matmul(Product("qkv", Epilogue.STORE, 960, 64 * steps, 1e-6), [Tiling(128, 32)], sm_count=132)
    assert not caplog.messages


def test_tiles_are_cut_to_fill_the_card():
    product = Product("gate_up", Epilogue.GLU, 2 * 9728, 2560, 1e-6)
    # For 64 tokens, 122 tiles. For 512, 256 tiles, where powers of two would give 304.
    assert {Tiling(64, 80), Tiling(128, 152)} <= fitted_tilings(product, sm_count=132)
    assert short_tiling(product, sm_count=132) == Tiling(16, 80)
    assert not short_tiling(product, sm_count=66)


@pytest.mark.parametrize(
    ("outputs", "tiles", "most_tokens"),
    [
        (2560, {(64, 40, 2), (128, 88, 4), (192, 88, 4), (128, 176, 4)}, 256),
        (4096, {(64, 64, 2), (128, 64, 2)}, 128),
    ],
)
def test_few_outputs_are_split_further_unless_bits_must_not_change(outputs, tiles, most_tokens):
    product = Product("down", Epilogue.ADD, outputs, 9728)
    assert {each[:3] for each in fitted_tilings(product, sm_count=132)} == tiles
    assert beats_cublas(product, most_tokens) and not beats_cublas(product, most_tokens + 1)
    assert {each[2:] for each in invariant_tilings(product, sm_count=132)} == {(2, False)}


@pytest.mark.parametrize(
    ("outputs", "inputs", "packing"), [(64, 96, None), (68, 64, None), (64, 64, Packing(8))]
)
def test_a_shape_that_is_not_covered_gets_no_tiling(outputs, inputs, packing):
    product = Product("other", Epilogue.STORE, outputs, inputs, 1e-6, packing=packing)
    assert not fitted_tilings(product, sm_count=132)
