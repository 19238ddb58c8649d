"""Gated DeltaNet in plain PyTorch, a token at a time."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.backends.plain.ops import rms_norm
from headrace.worker.base.batch import POSITION, SLOT, Batch, Kind
from headrace.worker.model.specs import DeltaNetSpec
from headrace.worker.model.weights import DeltaWeights

_L2_EPS = 1e-6


class State(NamedTuple):
    matrices: Tensor  # float32 [value_heads, value_dim, key_dim]
    inputs: Tensor  # [conv_width, channels]: position p's is in row p % conv_width

    @classmethod
    def of(cls, slot: Tensor, spec: DeltaNetSpec, dtype: torch.dtype) -> "State":
        border, end = spec.state_bytes(0), spec.state_bytes(dtype.itemsize)
        matrices = slot[:border].view(torch.float32).view(-1, spec.value_dim, spec.key_dim)
        return cls(matrices, slot[border:end].view(dtype).view(spec.conv_width, -1))


def advance(
    spec: DeltaNetSpec, heads: DeltaWeights, run: Tensor, start: int, state: State
) -> Tensor:
    """Takes a run's projections, which begin at position `start`, through the state, in place."""
    count, width, keys = len(run), spec.conv_width, spec.key_heads * spec.key_dim
    values = spec.value_heads * spec.value_dim
    raw, z, b, a = run.float().split([spec.channels, values, spec.value_heads, spec.value_heads], 1)

    before = torch.arange(start + 1 - width, start, device=run.device)
    inputs = torch.cat([state.inputs[before % width].float().where(before[:, None] >= 0, 0), raw])
    convolved = F.silu((inputs.unfold(0, width, 1) * heads.conv.T).sum(dim=2))
    last = torch.arange(start + count - width, start + count, device=run.device)
    state.inputs[last % width] = inputs[-width:].to(state.inputs.dtype)

    q, k, v = convolved.split([keys, keys, values], dim=1)
    q, k = (_unit_heads(each, spec) for each in (q, k))
    strength, v = b.sigmoid(), v.view(count, spec.value_heads, -1)
    decay = torch.exp(-heads.log_rates.exp() * F.softplus(a + heads.step_bias))
    matrices, results = state.matrices if start else state.matrices.zero_(), torch.empty_like(v)
    for t in range(count):
        matrices *= decay[t, :, None, None]
        surprise = v[t, :, :, None] - matrices @ k[t, :, :, None]
        matrices.baddbmm_(strength[t, :, None, None] * surprise, k[t, :, None, :])
        results[t] = (matrices @ q[t, :, :, None])[:, :, 0] * spec.key_dim**-0.5
    return (rms_norm(results, heads.norm).flatten(1) * F.silu(z)).to(run.dtype)


def _unit_heads(x: Tensor, spec: DeltaNetSpec) -> Tensor:
    x = x.view(len(x), spec.key_heads, -1)
    unit = x * torch.rsqrt(x.square().sum(dim=2, keepdim=True) + _L2_EPS)
    return unit.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)


class PlainRecurrence:
    log_tokens = 0

    def __init__(self, spec: DeltaNetSpec) -> None:
        self._spec = spec
        self._counts: list[int] = []
        self._snapshots: dict[int, int] = {}
        self._speculative = False
        self._unconfirmed: dict[
            DeltaWeights, tuple[Tensor, ...]
        ] = {}  # by layer, a run for each row

    def prepare(self, batch: Batch) -> None:
        self._speculative = batch.kind is Kind.SPECULATIVE
        self._counts = batch.counts.reshape(-1, batch.width).sum(axis=1).tolist()
        self._snapshots = dict(batch.snapshots)

    def mix(
        self, qkv: Tensor, gates: Tensor | None, heads: DeltaWeights, places: Tensor, states: Tensor
    ) -> Tensor:
        runs = (qkv if gates is None else torch.cat([qkv, gates], dim=1)).split(self._counts)
        if self._speculative:
            self._unconfirmed[heads] = runs
        return torch.cat(self._advance(runs, heads, places, states, keeps=not self._speculative))

    def keep(self, heads: DeltaWeights, places: Tensor, states: Tensor, accepted: Tensor) -> None:
        pairs = zip(self._unconfirmed[heads], accepted.tolist(), strict=True)
        self._advance(tuple(run[: 1 + count] for run, count in pairs), heads, places, states, True)

    def _advance(
        self,
        runs: tuple[Tensor, ...],
        heads: DeltaWeights,
        places: Tensor,
        states: Tensor,
        keeps: bool,
    ) -> list[Tensor]:
        results, first = [], 0
        for run, own in zip(runs, places.split(self._counts), strict=True):
            slot, start = int(own[0, SLOT]), int(own[0, POSITION])
            state = State.of(states[slot] if keeps else states[slot].clone(), self._spec, run.dtype)
            cuts = [at - first for at in self._snapshots if 0 < at - first < len(run)]
            for begin, end in pairwise([0, *cuts, len(run)]):
                if begin:
                    states[self._snapshots[first + begin]] = states[slot]
                results.append(self._advance_run(heads, run[begin:end], start + begin, state))
            first += len(own)
        return results

    def _advance_run(self, heads: DeltaWeights, run: Tensor, start: int, state: State) -> Tensor:
        return advance(self._spec, heads, run, start, state)
