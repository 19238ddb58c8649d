"""Makes a checkpoint of 4, 3 or 2 bits from one of 16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from tqdm import tqdm

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.base.device import Device
from headrace.worker.base.packed import UNIT, Packing, Quantized, round_to_nearest
from headrace.worker.loading.allocate import check_weights_fit
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.loading.sharding import layer_parts, names_of
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Layer, Weights
from headrace.worker.start import choices
from headrace.worker.tools.quantize.awq import quantize_layer
from headrace.worker.tools.quantize.calibration import Calibration
from headrace.worker.tools.quantize.export import Export, folder_appearing_whole

_GROUPS = (128, 64, 32)  # those that other readers of GPTQ know too
_PASSAGE_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class Recipe:
    bits: int
    method: Literal["awq", "round"] = "awq"
    text: Sequence[int] | None = None  # to calibrate on; if None, the model writes its own
    calibration_tokens: int
    device: Literal["auto", "cpu", "cuda"] = "auto"


def quantize(source: Path, out: Path, recipe: Recipe) -> Packing:
    spec, settings = read_spec(source), EngineSettings(device=recipe.device)
    if spec.packing:
        raise StartupError(f"{source} is already {spec.packing}; start from the 16-bit checkpoint")
    if spec.recurrent or any(layer.experts or layer.post_norms for layer in spec.layers):
        raise StartupError(
            f"quantize does not support model_type {spec.family!r}, nor any mixture of experts, "
            "Gemma or hybrid; serve it with --quantization, or take a published 4-bit checkpoint"
        )
    packing = Packing(recipe.bits, _group_size(spec))
    with folder_appearing_whole(out) as draft:
        device = choices.open_device(settings)
        dtype = choices.choose_dtype(settings, spec, device)
        check_weights_fit(spec, device, dtype)
        weights = load_weights(Checkpoint(source), spec, device, dtype)
        export = Export(draft, spec)
        layers = _quantized_layers(spec, weights, device, packing, recipe)
        for index, done in enumerate(tqdm(layers, "quantizing", len(spec.layers), unit="layer")):
            export.add_layer(index, *done)
        export.finish(source, weights, packing, recipe.method)
    return packing


def _group_size(spec: ModelSpec) -> int:
    layers = layer_parts(spec, names_of(spec))
    parts = [part for layer in layers for each in layer.values() for part in each]
    for module, outputs, inputs in parts:
        if outputs.size % UNIT or inputs.size % UNIT:
            raise StartupError(
                f"{module} is {outputs.size} by {inputs.size}; both must be multiples of {UNIT}"
            )
    return next(size for size in _GROUPS if all(part.inputs.size % size == 0 for part in parts))


def _quantized_layers(
    spec: ModelSpec, weights: Weights, device: Device, packing: Packing, recipe: Recipe
) -> Iterator[tuple[Layer, dict[str, Quantized]]]:
    if recipe.method == "round":
        return (
            (at, {name: round_to_nearest(each.dense, packing) for name, each in at.linears.items()})
            for at in weights.layers
        )
    available = recipe.calibration_tokens
    if recipe.text is not None:
        available = min(available, len(recipe.text))
        if max(recipe.text) >= spec.vocab_size:
            raise StartupError("the tokenizer gives ids that are beyond the model's vocabulary")
    length = min(_PASSAGE_TOKENS, spec.context_len, available)
    calibration, count = Calibration(spec, weights, device, length), available // length
    if recipe.text is None:
        passages = calibration.write(count)
    else:  # spread over the whole text
        starts = (index * len(recipe.text) // count for index in range(count))
        passages = torch.tensor([recipe.text[start : start + length] for start in starts])
    return (
        (layer, quantize_layer(layer, inputs, packing))
        for layer, inputs in calibration.observe(passages)
    )
