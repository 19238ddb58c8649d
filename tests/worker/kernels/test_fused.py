import pytest
import torch

from headrace.worker.backends.plain import ops as plain
from headrace.worker.kernels import fused
from headrace.worker.kernels.norms.norm_add import NormAdd, general_norm_add
from headrace.worker.kernels.taps.tap import tap
from headrace.worker.model.specs import GEGLU, SWIGLU, Glu
from headrace.worker.model.weights import Linear, PostNorm
from tests.worker.kernels.twins import (
    assert_rows_close,
    poison,
    random,
    random_norm,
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


@pytest.mark.parametrize(
    ("size", "unit"), [(72, GEGLU), (1025, Glu(1.702, up_offset=1, limit=2)), (9728, SWIGLU)]
)
def test_glu(device, size, unit):
    gate_up = random(device, 3, 2 * size, scale=3)
    assert_rows_close(fused.glu(gate_up, unit), plain.glu(gate_up.float(), unit))


@pytest.mark.hopper
@pytest.mark.parametrize("size", [328, 1400])
def test_tap(device, size):
    states, (out, expected) = random(device, 5, size), poison(device, 2, 6, 3 * size)
    tap(states, out[:5, size : 2 * size], sm_count=3)
    plain.PlainOps().tap(states, expected[:5, size : 2 * size])
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [72, 2560])
def test_join(device, size):
    embedded, states = random(device, 5, size, scale=0.02), random_residual(device, 5, size)
    norms = [random_norm(device, size), residual_norm(device, size), random_norm(device, size)]
    expected = plain.PlainOps().join(embedded, states, norms)
    assert_rows_close(fused.join(embedded, states, norms).view(-1, size), expected.view(-1, size))


def test_scale_and_cap(device):
    logits = random(device, 3, 1100, scale=40).float()
    expected = plain.soft_cap(logits / 2, 30)
    capped = fused.scale_and_cap(logits, Linear(logits, scale=0.5, cap=30))
    torch.testing.assert_close(capped, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("general", [pytest.param(False, marks=pytest.mark.hopper), True])
def test_norm_add(device, general, size=328):
    kernel = general_norm_add if general else NormAdd(size, 1e-6)
    norm, *of_updates = (random_norm(device, size) for _ in range(3))
    for post_norm in PostNorm(norm), PostNorm(norm, tuple(of_updates), random(device, 1)):
        updates = [random_residual(device, 3, size) for _ in post_norm.of_updates or [1]]
        residual = random(device, 3, size)
        expected = residual.float()
        plain.PlainOps().norm_add([each.float() for each in updates], post_norm, expected)
        kernel(updates, post_norm, residual)
        assert_rows_close(residual, expected)
        assert not torch.cat(updates).any()
