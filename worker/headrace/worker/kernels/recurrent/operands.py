"""What a layer's recurrent kernels work on, and how those in Triton read it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.kernels.recurrent import work
from headrace.worker.model.specs import DeltaNetSpec
from headrace.worker.model.weights import DeltaWeights

_RUN_FIELDS = tl.constexpr(work.RUN_FIELDS)
_FIRST, _COUNT, _STATE, _START = map(tl.constexpr, (work.FIRST, work.COUNT, work.STATE, work.START))
_L2_EPS = tl.constexpr(1e-6)


class Operands(NamedTuple):
    """As in the seam. A slot begins as the twin's `State`, and any logs follow."""

    qkv: Tensor
    gates: Tensor | None
    heads: DeltaWeights
    places: Tensor
    states: Tensor

    def gate_columns(self, spec: DeltaNetSpec) -> Tensor:
        return self.qkv[:, -2 * spec.value_heads :] if self.gates is None else self.gates

    def matrices(self) -> Tensor:
        return self.states.view(torch.float32)

    def histories(self, spec: DeltaNetSpec) -> Tensor:
        return self.states[:, spec.state_bytes(0) :].view(self.qkv.dtype)


def padded(size: int) -> int:
    """To a size that Triton's products take."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def read_run(runs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    record = runs + (1 + index) * _RUN_FIELDS
    first, slot = tl.load(record + _FIRST).to(tl.int64), tl.load(record + _STATE).to(tl.int64)
    return first, tl.load(record + _COUNT), slot, tl.load(record + _START)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def log_decay(step: tl.tensor, log_rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = step.to(tl.float32) + bias
    power = tl.exp(-tl.abs(x))
    # Adding 1 would round away the slowest decays.
    softplus = tl.where(power < 0.01, power - power * power / 2, tl.log(1 + power))
    return -tl.exp(log_rate) * (softplus + tl.where(x > 0, x, 0))


@triton.jit
def gated_norm(
    x: tl.tensor, weight: tl.tensor, z: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + EPS)
    return x * scale * weight.to(tl.float32) * silu(z.to(tl.float32))
