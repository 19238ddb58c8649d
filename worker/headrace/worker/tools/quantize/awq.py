"""Activation-aware quantization (AWQ; Lin and others, 2023) of one layer.

A column that meets large inputs is scaled up before rounding, which shrinks its error. Whatever
makes that input is scaled down by as much, so that but for rounding the layer is unchanged.
"""

import torch
from torch import Tensor

from headrace.worker.base.packed import Packing, Quantized, round_to_nearest
from headrace.worker.model.specs import AttentionSpec
from headrace.worker.model.weights import Layer
from headrace.worker.tools.quantize.calibration import InputSums

_POWERS = [step / 20 for step in range(20)]
_REACHES = [1 - step / 20 for step in range(11)]


def quantize_layer(
    layer: Layer, inputs: dict[str, InputSums], packing: Packing
) -> dict[str, Quantized]:
    """Rescales `layer` in place. Its norms and biases are saved with the matrices returned."""
    matrices = {}
    for name, scales in rescale(layer, inputs, packing).items():
        products = inputs[name].products / scales.outer(scales)
        matrices[name] = _round_with_clipping(layer.linears[name].dense, products, packing)
    return matrices


def rescale(layer: Layer, inputs: dict[str, InputSums], packing: Packing) -> dict[str, Tensor]:
    """Returns what each matrix's columns were multiplied by."""
    attention = layer.spec.mixer
    assert layer.mlp and isinstance(attention, AttentionSpec)

    def search(name: str, sizes: Tensor | None = None) -> Tensor:
        weight, seen = layer.linears[name].dense, inputs[name]
        return _best_scales(weight, seen.sizes if sizes is None else sizes, seen.products, packing)

    # The query heads of one KV head read the same values, so they must share their scales.
    by_head = inputs["out"].sizes.view(attention.kv_heads, -1, attention.head_dim)
    shared = by_head.mean(dim=1, keepdim=True).expand_as(by_head)
    scales = {"out": search("out", shared.flatten())}
    scales |= {name: search(name) for name in ("qkv", "gate_up", "down")}

    for name, norm in [("qkv", layer.mixer.norm), ("gate_up", layer.mlp.norm)]:
        # The norm is saved in 16 bits, so the columns get the scale that it will really have.
        saved = (norm.weight / scales[name]).bfloat16().float()
        scales[name] = torch.where(saved == 0, scales[name], norm.weight / saved)
        norm.weight.copy_(saved)
    of_values = scales["out"].view_as(by_head)[:, 0].flatten()
    # The rows of V, and those of up, are the last of their matrices.
    for feeding, divisors in [(layer.mixer.qkv, of_values), (layer.mlp.gate_up, scales["down"])]:
        feeding.dense[-len(divisors) :] /= divisors[:, None]
        if feeding.bias is not None:
            feeding.bias[-len(divisors) :] /= divisors
    for name in layer.linears:
        layer.linears[name].dense.mul_(scales[name])
    return scales


def _best_scales(weight: Tensor, sizes: Tensor, products: Tensor, packing: Packing) -> Tensor:
    """The power of the inputs' sizes that leaves the least error in the outputs."""
    sizes = sizes.clamp(min=1e-4 * float(sizes.max()) + 1e-20)
    sizes = sizes / (sizes.max().sqrt() * sizes.min().sqrt())

    def error(scales: Tensor) -> float:
        change = round_to_nearest(weight * scales, packing).dense() / scales - weight
        return float((change @ products).mul_(change).sum())

    return min((sizes**power for power in _POWERS), key=error)


def _round_with_clipping(weight: Tensor, products: Tensor, packing: Packing) -> Quantized:
    """Clipping a scale group's extremes makes its steps finer. Each clips as far as pays."""
    groups = packing.groups(weight.shape[1])
    within = products.unflatten(1, (groups, -1)).unflatten(0, (groups, -1))
    within = within.diagonal(dim1=0, dim2=2).movedim(2, 0)  # [groups, columns, columns]

    def errors(reach: float) -> Tensor:
        change: Tensor = round_to_nearest(weight, packing, reach).dense() - weight
        change = change.view(len(weight), groups, -1).transpose(0, 1)
        return (change.matmul(within) * change).sum(dim=2).T

    best = torch.stack([errors(reach) for reach in _REACHES]).argmin(dim=0)
    return round_to_nearest(weight, packing, weight.new_tensor(_REACHES)[best, None])
