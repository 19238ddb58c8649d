import pytest
import torch

from headrace.worker.backends.plain import ops as plain
from headrace.worker.base.packed import FP8_MAX, Packing, to_fp8
from headrace.worker.kernels.gemm import fp8_matmul
from headrace.worker.model.weights import Linear
from tests.worker.kernels.twins import (
    assert_rows_close,
    poison,
    random,
    random_norm,
    random_quantized,
)


@pytest.fixture(autouse=True)
def fp8_cores(device):
    if getattr(device, "capability", (9, 0)) < (8, 9):
        pytest.skip("this card has no FP8 tensor cores")


def matrix_scaled_by(device, scaled_by, outputs, inputs):
    packing = Packing(8, None if scaled_by == "row" else 128, floating=True)
    quantized = random_quantized(device, packing, outputs, inputs)
    if scaled_by == "block":
        quantized.scales.copy_(quantized.scales[torch.arange(outputs) // 128 * 128])
    return quantized.packed(), quantized.dense()


def scale_of_each(x):
    return x.scales.T.repeat_interleave(x.codes.shape[1] // len(x.scales), dim=1)[: x.tokens]


def meant(x):
    return x.codes[: x.tokens].float() * scale_of_each(x)


def assert_rounded(x, exact):
    """To FP8's 4 bits, or its smallest step."""
    allowed = exact.abs() * 2**-4 + scale_of_each(x) * 2**-9
    assert ((meant(x) - exact).abs() <= allowed).all()


@pytest.mark.parametrize("scaled_by", ["row", "group", "block"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "mlp"),
    [
        (65, 32 * 20, 96),
        (67, 512, 512),
        pytest.param(2049, 2560, 9728, marks=pytest.mark.needs_gpu),
    ],
    ids=["odd", "blocks", "full"],
)
def test_an_mlp(device, scaled_by, tokens, hidden, mlp):
    gate_up, dense_gate_up = matrix_scaled_by(device, scaled_by, 2 * mlp, hidden)
    down, dense_down = matrix_scaled_by(device, scaled_by, hidden, mlp)
    assert (down.block_scales is None) == (scaled_by == "group" or mlp == 96)
    x, norm = random(device, tokens, hidden, scale=3), random_norm(device, hidden)
    normed = fp8_matmul.rounded(x, norm, gate_up)
    assert_rounded(normed, plain.rms_norm(x.float(), norm))
    both = poison(device, tokens, 2 * mlp, dtype=torch.float32)
    fp8_matmul.linear(normed, Linear(gate_up), both, add=False)
    assert_rows_close(both, meant(normed) @ dense_gate_up.T)
    activated = fp8_matmul.rounded_glu(normed, gate_up, down)
    assert_rounded(activated, plain.glu(both))

    product = meant(activated) @ dense_down.T
    bias, (stored, added) = random(device, hidden), poison(device, 2, tokens + 2, hidden)
    fp8_matmul.linear(activated, Linear(down, bias), stored[1:-1], add=False)
    assert_rows_close(stored[1:-1], product + bias)
    added[1:-1] = x
    fp8_matmul.linear(activated, Linear(down, scale=0.25), added[1:-1], add=True)
    assert_rows_close(added[1:-1], product / 4 + x)
    assert stored[[0, -1]].isnan().all() and added[[0, -1]].isnan().all()


def test_groups_round_as_pytorch_rounds_them(device):
    every = torch.arange(-(2**15), 2**15, device=device.torch).short().view(torch.bfloat16)
    numbers = every[every.abs() <= FP8_MAX][-270 * 127 :].view(270, 127)
    x = torch.cat([numbers, torch.full_like(numbers[:, :1], FP8_MAX)], dim=1)
    into, _ = matrix_scaled_by(device, "row", 2, 3 * 128)
    _, codes, scales = fp8_matmul.rounded(torch.cat([x, x * 4, x * 0], dim=1), None, into)
    assert scales[:2, :270].unique().tolist() == pytest.approx([1, 4])
    assert torch.equal(codes[:270].float(), to_fp8(torch.cat([x, x, x * 0], dim=1)).float())
