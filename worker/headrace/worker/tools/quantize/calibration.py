"""Runs a model over calibration text, a layer at a time, and notes what each matrix is given."""

import random
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from headrace.wire.plan import Join, Plan, Sampling
from headrace.worker.backends.plain.attention import plain_mixers
from headrace.worker.backends.plain.ops import PlainOps, rms_norm
from headrace.worker.base.batch import Limits
from headrace.worker.base.device import Device
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Layer, Linear, Norm, Weights
from headrace.worker.step.forward import Forward
from headrace.worker.step.pools import Pools
from headrace.worker.step.runner import Runner
from headrace.worker.step.sampler import Sampler
from headrace.worker.step.tables import Tables

_WRITTEN_AT_ONCE = 32  # passages
_BLOCK_SIZE = 16


@dataclass
class InputSums:
    """Of one matrix's inputs, over all tokens."""

    sizes: Tensor  # of each |x[i]|
    products: Tensor  # of each x[i] x[j], which give the error that any change of weights causes


class Calibration:
    def __init__(self, spec: ModelSpec, weights: Weights, device: Device, length: int) -> None:
        """Each passage has `length` tokens."""
        self._device, self._length = device, length
        self._limits = Limits(
            max_model_len=length,
            max_running=_WRITTEN_AT_ONCE,
            max_batch_tokens=max(length, _WRITTEN_AT_ONCE),
            block_size=_BLOCK_SIZE,
        )
        self._decoder = Decoder(spec, weights, PlainOps(), plain_mixers(spec, self._limits, device))

    def write(self, count: int) -> Tensor:
        """Passages that the model samples itself. Each goes on from a random token."""
        firsts = random.Random(0).choices(range(self._decoder.spec.vocab_size), k=count)
        starts = range(0, count, _WRITTEN_AT_ONCE)
        return torch.cat([self._write(firsts[at : at + _WRITTEN_AT_ONCE], at) for at in starts])

    def _write(self, first_tokens: list[int], seed: int) -> Tensor:
        rows, limits = list(range(len(first_tokens))), self._limits
        forward = Forward(self._decoder, Tables(self._device, limits))
        forward.pools.allocate([len(rows) * limits.blocks_per_row])
        runner = Runner(forward, Sampler(forward, max_logprobs=0))
        joins = [
            self._join(row, first, Sampling(temperature=1, seed=seed + row))
            for row, first in enumerate(first_tokens)
        ]
        for position in tqdm(range(self._length - 1), "writing calibration text", unit="step"):
            runs = rows, [position] * len(rows), [1] * len(rows), [True] * len(rows)
            runner.run(Plan([] if position else joins, [], *runs))()
        return forward.tables.tokens[: len(rows)]

    def observe(self, passages: Tensor) -> Iterator[tuple[Layer, dict[str, InputSums]]]:
        """A float32 copy of each layer, and its matrices' inputs by their names."""
        tables = Tables(self._device, self._limits)
        plan = Plan([self._join(0, 0, Sampling())], [], [0], [0], [self._length], [False])
        tables.apply(plan)
        decoder = self._decoder
        decoder.mixers.prepare([batch := tables.batch(plan)])
        places = self._device.tensor(batch.places)
        states = decoder.weights.embedding[passages].float() * decoder.spec.embedding_scale
        for layer in map(_float32_copy, decoder.weights.layers):
            alone = replace(decoder.spec, layers=(layer.spec,))
            pools = Pools(alone, _BLOCK_SIZE, torch.float32, places.device)
            pools.allocate([self._limits.blocks_per_row])
            observed = replace(decoder, ops=(ops := _ObservingOps()))
            for hidden in states:
                observed.apply_layer(layer, hidden, places, pools.by_layer[0])
            yield layer, {name: ops.inputs[id(each)] for name, each in layer.linears.items()}

    def _join(self, row: int, first_token: int, sampling: Sampling) -> Join:
        count = self._limits.blocks_per_row
        blocks = list(range(1 + row * count, 1 + (row + 1) * count))
        return Join(row, np.int32(first_token).tobytes(), 1, sampling, [blocks])


def _float32_copy(layer: Layer) -> Layer:
    copy = deepcopy(layer)
    tensors = [each.weight for each in copy.norms.values()]
    for linear in copy.linears.values():
        tensors += [linear.dense] if linear.bias is None else [linear.dense, linear.bias]
    for tensor in tensors:
        tensor.data = tensor.float()
    return copy


class _ObservingOps(PlainOps):
    def __init__(self) -> None:
        self.inputs: dict[int, InputSums] = {}  # by id() of the Linear

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        self._note(rms_norm(x, norm), linear)
        return super().norm_linear(x, norm, linear)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self._note(x, linear)
        super().linear_add(x, linear, residual)

    def _note(self, x: Tensor, linear: Linear) -> None:
        if (seen := self.inputs.get(id(linear))) is None:
            size = x.shape[1]
            seen = self.inputs[id(linear)] = InputSums(x.new_zeros(size), x.new_zeros(size, size))
        seen.sizes += x.abs().sum(dim=0)
        seen.products.addmm_(x.T, x)
