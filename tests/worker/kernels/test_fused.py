import pytest
import torch

from headrace.worker.backends.plain import ops as plain
from headrace.worker.kernels import fused
from tests.worker.kernels.twins import (
    assert_rows_close,
    poison,
    random,
    random_residual,
    residual_norm,
)


@pytest.mark.parametrize("size", [72, 2560])
def test_embed(device, size):
    embedding = random(device, 50, size)
    table = torch.randint(50, (3, 9), dtype=torch.int32, device=device.torch)
    places = table.new_tensor([[2, 8, 0], [0, 0, 0], [1, 4, 0]])
    out, expected = poison(device, 2, 4, size)
    fused.embed(embedding, 12.5, table, places, out[:3])
    plain.PlainOps().embed(embedding, 12.5, table, places, expected[:3])
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [72, 2560])
def test_rms_norm(device, size):
    x, norm = random_residual(device, 5, size), residual_norm(device, size)
    assert_rows_close(fused.rms_norm(x, norm), plain.rms_norm(x.float(), norm))


@pytest.mark.parametrize("size", [72, 1025, 9728])
def test_glu(device, size):
    gate_up = random(device, 3, 2 * size, scale=3)
    assert_rows_close(fused.glu(gate_up), plain.glu(gate_up.float()))
