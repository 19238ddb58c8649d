"""The CPU's batch-invariant backend: a token's bits depend on nothing else in its step.

BLAS chooses its kernel by the number of rows, element-wise functions round otherwise in a scalar
tail than in a vector, and threads cut a tensor wherever its size suggests. So here no call's shape
depends on the batch: products take a fixed number of rows, and all else takes one token.
"""

import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.backends.plain import sampling
from headrace.worker.backends.plain.attention import PlainAttention, rotate_and_store
from headrace.worker.backends.plain.ops import PlainOps, glu, rms_norm, soft_cap
from headrace.worker.backends.plain.recurrence import PlainRecurrence, State
from headrace.worker.base.batch import POSITION, Batch, Limits
from headrace.worker.base.device import Device
from headrace.worker.model.seam import Mixers
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import (
    DeltaWeights,
    ExpertsWeights,
    HeadWeights,
    Linear,
    Norm,
    PostNorm,
)

log = logging.getLogger(__name__)

_TILE_ROWS = 16
_TRIAL_LINES = 64


def _by_token(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.split(1) for each in tensors), strict=True)


def _map_tokens(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([*map(function, x.split(1))])


class DeterministicOps(PlainOps):
    def __init__(self) -> None:
        self._tile_rows: dict[torch.Size, int] = {}  # by the matrix's shape

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        return self._linear(_map_tokens(lambda each: rms_norm(each, norm), x), linear)

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        return _map_tokens(lambda each: glu(each, gate_up.glu), self.norm_linear(x, norm, gate_up))

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        residual += self._linear(x, linear) * linear.scale  # `alpha` fuses only in a vector

    def experts_add(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, residual: Tensor
    ) -> None:
        for token, place, own_residual in _by_token(x, places, residual):
            super().experts_add(token, experts, place, own_residual)

    def norm_add(self, updates: list[Tensor], post_norm: PostNorm, residual: Tensor) -> None:
        for own_residual, *own_updates in _by_token(residual, *updates):
            super().norm_add(own_updates, post_norm, own_residual)

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = self.norm_linear(x, norm, head).float() * head.scale
        return _map_tokens(lambda each: soft_cap(each, head.cap), logits)

    @staticmethod
    def draw(
        logits: Tensor, draws: Tensor, filtered: bool, table: Tensor, out: Tensor
    ) -> Tensor | None:
        cutoffs = [
            sampling.draw_tokens(own_logits, draw, filtered, table, drawn)
            for own_logits, draw, drawn in _by_token(logits, draws, out)
        ]
        return torch.cat([each for each in cutoffs if each is not None]) if filtered else None

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        if (shape := linear.dense.shape) not in self._tile_rows:
            self._tile_rows[shape] = _choose_tile_rows(linear.dense)
        tile, results = x.new_zeros(self._tile_rows[shape], x.shape[1]), []
        for tokens in x.split(len(tile)):
            tile[: len(tokens)] = tokens  # a copy, since BLAS also looks at the alignment
            results.append(F.linear(tile, linear.dense)[: len(tokens)])
        return torch.cat(results) if linear.bias is None else torch.cat(results) + linear.bias


def _choose_tile_rows(weight: Tensor) -> int:
    """BLAS does not promise to sum every row of a tile in one order, so this tries it.

    The trial's matrix has terms that cancel, which makes another order show even in 16 bits.
    """
    random, (outputs, inputs) = torch.Generator().manual_seed(0), weight.shape
    halves = torch.randn(1 + _TRIAL_LINES, inputs // 2, generator=random).to(weight.dtype)
    token = F.pad(torch.cat([halves[:1], halves[:1]], dim=1), (0, inputs % 2))
    lines = F.pad(torch.cat([halves[1:], -halves[1:]], dim=1), (0, inputs % 2))
    results = F.linear(token.repeat(_TILE_ROWS, 1), lines[torch.arange(outputs) % _TRIAL_LINES])
    if (results == results[0]).all():
        return _TILE_ROWS
    log.warning(
        "this BLAS rounds the rows of a batch unequally with a matrix of %d by %d, so "
        "--deterministic multiplies by it one token at a time, which is slow",
        *weight.shape,
    )
    return 1


class DeterministicAttention(PlainAttention):
    """Each token attends by itself, to exactly the keys that it sees."""

    reads_unwritten_slots = False

    def prepare(self, batch: Batch) -> None:
        self._counts = batch.counts.tolist()
        self._tables = self._device.tensor(batch.blocks).tensor_split(
            batch.block_offsets[1:-1].tolist()
        )

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        spec = self._spec
        qkv, gates = qkv.tensor_split([(spec.heads + 2 * spec.kv_heads) * spec.head_dim], dim=1)
        queries = (
            rotate_and_store(token, heads.qk_norms, self._rope, place, kv, spec.v_norm)
            for token, place in _by_token(qkv, places)
        )
        # All KV is stored first, since a run may read blocks that another writes in this step.
        tokens = iter([*zip(queries, places[:, POSITION].tolist(), strict=True)])
        results = []
        for table, count in zip(self._tables, self._counts, strict=True):
            # [tokens, kv_heads, head_dim], so that no stride depends on the run's length.
            keys, values = (
                half[table].to(qkv.dtype).transpose(1, 2).contiguous().flatten(0, 1)
                for half in kv.unbind(1)
            )
            for _ in range(count):
                query, position = next(tokens)
                seen = slice(max(position + 1 - spec.window, 0) if spec.window else 0, position + 1)
                results.append(self._attend_one(query, keys[seen], values[seen], heads.sinks))
        attended = torch.cat(results)
        if spec.gated:
            return (attended * _map_tokens(torch.sigmoid, gates.float())).to(qkv.dtype)
        return attended

    def _attend_one(self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        visible = q.new_ones((1, 1, 1, len(keys)), dtype=torch.bool)
        keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        return self._weigh(q[:, :, None].clone(), keys, values, visible, sinks).flatten(1)


class DeterministicRecurrence(PlainRecurrence):
    def _advance_run(self, heads: DeltaWeights, run: Tensor, start: int, state: State) -> Tensor:
        advance, tokens = super()._advance_run, enumerate(run.split(1), start)
        return torch.cat([advance(heads, token, position, state) for position, token in tokens])


def deterministic_mixers(spec: ModelSpec, limits: Limits, device: Device) -> Mixers:
    kinds = spec.attention_kinds
    mixers = Mixers({each: DeterministicAttention(each, limits, device) for each in kinds})
    mixers.recurrence = DeterministicRecurrence(spec.recurrent) if spec.recurrent else None
    return mixers
