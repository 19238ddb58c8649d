"""Products whose parts are stored head by head. They are read so, and their rows then sorted."""

from typing import NamedTuple

import torch

from headrace.worker.base.packed import Packed
from headrace.worker.model.specs import GATES, AttentionSpec, DeltaNetSpec, Names, Product
from headrace.worker.model.weights import Linear


class Interleaving(NamedTuple):
    heads: int
    sizes: tuple[int, ...]  # of the product's parts
    held: list[tuple[int, ...]]  # for each stored matrix, the numbers of its parts

    @classmethod
    def of(
        cls, product: Product, mixer: AttentionSpec | DeltaNetSpec, names: Names
    ) -> "Interleaving | None":
        sizes = product.stacked
        if isinstance(mixer, AttentionSpec):
            is_gated = mixer.gated and product.name == "qkv"  # a head's gate follows its query
            return cls(mixer.heads, sizes, [(0, 3), (1,), (2,)]) if is_gated else None
        if not (names.by_key_head and product.name in ("qkv", GATES)):
            return None
        numbers = tuple(range(len(sizes)))
        return cls(mixer.key_heads, sizes, [each for each in (numbers[:4], numbers[4:]) if each])

    @property
    def stored_sizes(self) -> tuple[int, ...]:
        return tuple(sum(self.sizes[part] for part in parts) for parts in self.held)

    def sort(self, linear: Linear) -> None:
        found: dict[int, torch.Tensor] = {}
        stored = torch.arange(sum(self.sizes)).split(self.stored_sizes)
        for rows, parts in zip(stored, self.held, strict=True):
            heads = self.heads if len(parts) > 1 else 1
            pieces = rows.view(heads, -1).split([self.sizes[part] // heads for part in parts], 1)
            found |= dict(zip(parts, pieces, strict=True))
        order = torch.cat([found[part].flatten() for part in sorted(found)])
        weight = linear.weight
        tensors = [weight.codes, weight.scales.T] if isinstance(weight, Packed) else [weight]
        for each in tensors if linear.bias is None else [*tensors, linear.bias]:
            each.copy_(each[order])
