import pytest

from headrace.worker.base.packed import Packing
from headrace.worker.kernels.gemm.matmul import Matmul, Tiling, fitted_tilings
from headrace.worker.model.specs import Epilogue, Product
from tests.worker.kernels.twins import check_product

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs", "tiling", "batches"),
    [
        (Epilogue.STORE, 136, 64 * 3, Tiling(2, 40), [17, 150]),
        (Epilogue.STORE, 24, 64, Tiling(1, 16), [64 * 13 + 5]),
        (Epilogue.GLU, 2 * 176, 64 * 7, Tiling(2, 152), [130]),
        (Epilogue.GLU, 2 * 56, 64 * 2, Tiling(1, 8), [63, 64]),
        (Epilogue.ADD, 104, 64 * 5, Tiling(1, 40), [19, 70]),
        (Epilogue.ADD, 264, 64 * 8, Tiling(2, 256), [33]),
        (Epilogue.ADD, 56, 64, Tiling(2, 24), [129]),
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
        (Epilogue.GLU, 19456, 2560),
        (Epilogue.GLU, 24576, 4096),
        (Epilogue.ADD, 2560, 9728),
    ],
)
def test_full_sizes(device, epilogue, outputs, inputs):
    product = Product("full", epilogue, outputs, inputs, 1e-6)
    matmul = Matmul(product, fitted_tilings(product, device.sm_count), device.sm_count)
    check_product(device, matmul, product, [17, 64, 96, 192, 256, 512, 640, 1025, 3333, 8192])


@pytest.mark.parametrize("steps", [9, 10])
def test_the_compiler_lets_products_overlap(steps, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    Matmul(Product("qkv", Epilogue.STORE, 960, 64 * steps, 1e-6), [Tiling(2, 32)], sm_count=132)
    assert not caplog.messages


def test_tiles_are_cut_to_fill_the_card():
    product = Product("gate_up", Epilogue.GLU, 2 * 9728, 2560, 1e-6)
    # For 64 tokens, 122 tiles. For 512, 256 tiles, where powers of two would give 304.
    assert {Tiling(1, 80), Tiling(2, 152)} <= fitted_tilings(product, sm_count=132)


@pytest.mark.parametrize(
    ("outputs", "inputs", "packing"), [(64, 96, None), (68, 64, None), (64, 64, Packing(8))]
)
def test_a_shape_that_is_not_covered_gets_no_tiling(outputs, inputs, packing):
    product = Product("other", Epilogue.STORE, outputs, inputs, 1e-6, packing=packing)
    assert not fitted_tilings(product, sm_count=132)
