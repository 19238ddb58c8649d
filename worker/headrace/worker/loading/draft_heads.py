"""Allocates a draft head's weights beside its model's, and fills them."""

from dataclasses import replace

import torch

from headrace.worker.base.device import Device
from headrace.worker.base.packed import Packed, round_to_nearest
from headrace.worker.loading.allocate import Departures, allocate
from headrace.worker.loading.checkpoint import Checkpoint, Reader, Span
from headrace.worker.loading.draft_head_config import MTP_ROOT
from headrace.worker.loading.fill import Filler
from headrace.worker.loading.fp8_pool import fit_to_fp8_pool
from headrace.worker.loading.random_weights import random_weights
from headrace.worker.loading.sharding import Part
from headrace.worker.model.draft_heads import DraftHeadSpec, DraftHeadWeights
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear, Norm, RoundedHead, Weights

_ROWS_AT_ONCE = 4096  # of the output head, so that rounding it takes little memory


def has_mtp(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(f"{MTP_ROOT}.") for name in checkpoint)


def load_head(
    checkpoint: Checkpoint | None, spec: DraftHeadSpec, model: Weights, device: Device
) -> DraftHeadWeights:
    """Without a checkpoint, the weights are random."""
    like, size, only_layers = model.embedding, spec.hidden_size, replace(spec, vocab_size=0)
    if checkpoint:
        own = allocate(only_layers, device, like.dtype, Departures())
    else:
        own = random_weights(only_layers, device, like.dtype)

    def small_head(of: Product) -> RoundedHead:
        assert of.packing
        packed = Packed.empty(of.packing, of.rows, size, like.device)
        weight = packed if device.keeps_packed else like.new_empty(of.rows, size)
        return RoundedHead(weight, scale=of.scale, cap=of.cap, exact=model.head.dense)

    weights = DraftHeadWeights(
        model.embedding,
        own.layers,
        own.final_norm,
        model.head,
        fc=like.new_empty(size, spec.fc_states * size),
        fc_norms=[Norm(like.new_ones(size), spec.norm_eps) for _ in spec.fc_norms],
        small_heads=[*map(small_head, spec.small_heads)],
    )
    if checkpoint:
        fill_head(checkpoint, spec, weights, device)
    else:
        generator = torch.Generator(like.device).manual_seed(0)
        weights.fc.normal_(std=weights.fc.shape[1] ** -0.5, generator=generator)
    fill_small_heads(spec, weights)
    device.finish_loading()
    return weights


def fill_head(
    checkpoint: Checkpoint, spec: DraftHeadSpec, weights: DraftHeadWeights, device: Device
) -> None:
    _HeadFiller(Reader(checkpoint, device), spec).fill_head(spec, weights)


def fill_small_heads(spec: DraftHeadSpec, weights: DraftHeadWeights) -> None:
    """Rounds the output head as it is now."""
    for product, small in zip(spec.small_heads, weights.small_heads, strict=True):
        assert product.packing
        for first in range(0, product.rows, _ROWS_AT_ONCE):
            rows = slice(first, min(first + _ROWS_AT_ONCE, product.rows))
            rounded = round_to_nearest(weights.head.dense[rows], product.packing)
            if isinstance(target := small.weight, Packed):
                packed = rounded.packed()
                target.codes[rows], target.scales[:, rows] = packed.codes, packed.scales
            else:
                target[rows] = rounded.dense()


class _HeadFiller(Filler):
    def fill_head(self, spec: DraftHeadSpec, weights: DraftHeadWeights) -> None:
        names, reader, prefix = self._names, self._reader, f"{spec.root}.".removeprefix(".")
        outputs, inputs = weights.fc.shape
        whole = Part(f"{prefix}fc", Span.all(outputs), Span.all(inputs))
        self._linear(Linear(weights.fc), Product("fc", Epilogue.STORE, outputs, inputs), [whole])
        for norm, module in zip(weights.fc_norms, spec.fc_norms, strict=True):
            self._norm(norm, prefix + module, names.norm_offset)
        self._norm(weights.final_norm, names.final_norm, names.norm_offset)
        for index, layer in enumerate(weights.layers):
            self._layer(index, layer)
        reader.check_finite()
        fit_to_fp8_pool(weights.layers, names, reader)
        checkpoint = reader.checkpoint
        checkpoint.unread = {name for name in checkpoint.unread if name.startswith(prefix)}
        self._check_unread()
