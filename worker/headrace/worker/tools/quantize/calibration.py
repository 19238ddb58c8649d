"""Runs a model over calibration text, a layer at a time, and notes what each matrix is given."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from headrace.wire.plan import Join, Plan, Sampling
from headrace.worker.backends.plain.ops import PlainAttention, PlainOps, rms_norm
from headrace.worker.loading.config import ModelConfig
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.rope import rope_table
from headrace.worker.model.seam import Device, Limits
from headrace.worker.model.weights import MATRICES, Layer, Linear, Norm, Weights
from headrace.worker.start.startup import new_pool
from headrace.worker.step.runner import Runner
from headrace.worker.step.tables import Tables

WRITTEN_AT_ONCE = 32  # passages
_BLOCK_SIZE = 16


@dataclass
class Inputs:
    """Sums over all tokens."""

    sizes: Tensor  # of each |x[i]|
    products: Tensor  # of each x[i] x[j], which give the error that any change of weights causes


class Calibration:
    def __init__(self, config: ModelConfig, weights: Weights, device: Device, length: int) -> None:
        """Each passage has `length` tokens."""
        self._config, self._weights, self._device, self._length = config, weights, device, length
        self._limits = Limits(
            max_model_len=length,
            max_running=WRITTEN_AT_ONCE,
            max_batch_tokens=max(length, WRITTEN_AT_ONCE),
            block_size=_BLOCK_SIZE,
        )
        rope = rope_table(config.rope, config.head_dim, length, device.torch)
        self._attention = PlainAttention(device, rope, _BLOCK_SIZE, config.window)

    def write(self, first_tokens: list[int], seed: int, positions: Iterable[int]) -> Tensor:
        """Passages that the model samples itself. `positions` is range(length - 1), wrapped."""
        rows, limits = list(range(len(first_tokens))), self._limits
        blocks, dtype = len(rows) * limits.blocks_per_row, self._weights.embedding.dtype
        pool = new_pool(self._config, limits, blocks, self._device, dtype)
        decoder = Decoder(self._weights, PlainOps(), self._attention)
        runner = Runner(decoder, self._device, limits, pool)
        joins = [
            self._join(row, first, Sampling(temperature=1, seed=seed + row))
            for row, first in enumerate(first_tokens)
        ]
        for position in positions:
            runs = rows, [position] * len(rows), [1] * len(rows), [True] * len(rows)
            runner.run(Plan([] if position else joins, [], [], *runs))()
        return runner.tables.tokens[: len(rows)]

    def observe(self, passages: Tensor) -> Iterator[tuple[Layer, dict[str, Inputs]]]:
        """A float32 copy of each layer, and its matrices' inputs by their fields in `Layer`."""
        tables = Tables(self._device, self._limits)
        plan = Plan([self._join(0, 0, Sampling())], [], [], [0], [0], [self._length], [False])
        tables.apply(plan)
        self._attention.prepare(batch := tables.batch(plan))
        places, blocks = self._device.tensor(batch.places), self._limits.blocks_per_row
        one_layer = replace(self._config, layers=1)
        (kv,) = new_pool(one_layer, self._limits, blocks, self._device, torch.float32)
        states = self._weights.embedding[passages].float()
        for layer in map(_float32_copy, self._weights.layers):
            ops = _ObservingOps()
            decoder = Decoder(self._weights, ops, self._attention)
            for hidden in states:
                decoder.apply_layer(layer, hidden, places, kv)
            yield layer, {name: ops.inputs[id(getattr(layer, name))] for name in MATRICES}

    def _join(self, row: int, first_token: int, sampling: Sampling) -> Join:
        count = self._limits.blocks_per_row
        blocks = list(range(1 + row * count, 1 + (row + 1) * count))
        return Join(row, np.int32(first_token).tobytes(), 1, sampling, blocks)


def _float32_copy(layer: Layer) -> Layer:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, copy=True)

    def linear(of: Linear) -> Linear:
        return Linear(copy(of.dense), None if of.bias is None else copy(of.bias))

    return Layer(
        attention_norm=replace(layer.attention_norm, weight=copy(layer.attention_norm.weight)),
        mlp_norm=replace(layer.mlp_norm, weight=copy(layer.mlp_norm.weight)),
        qk_norms=layer.qk_norms,
        **{name: linear(getattr(layer, name)) for name in MATRICES},
    )


class _ObservingOps(PlainOps):
    def __init__(self) -> None:
        self.inputs: dict[int, Inputs] = {}  # by id() of the Linear

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        self._note(rms_norm(x, norm), linear)
        return super().norm_linear(x, norm, linear)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self._note(x, linear)
        super().linear_add(x, linear, residual)

    def _note(self, x: Tensor, linear: Linear) -> None:
        size = x.shape[1]
        if id(linear) not in self.inputs:
            self.inputs[id(linear)] = Inputs(x.new_zeros(size), x.new_zeros(size, size))
        self.inputs[id(linear)].sizes += x.abs().sum(dim=0)
        self.inputs[id(linear)].products.addmm_(x.T, x)
