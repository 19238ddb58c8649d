"""A draft head as data: a few layers of its own, between the model's embedding and output head."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from headrace.worker.base.packed import BLOCK, Packing
from headrace.worker.model.specs import ModelSpec, Product
from headrace.worker.model.weights import Norm, RoundedHead, Weights

_SMALL_HEAD_BITS = 4  # our kernels read fewer no faster


@dataclass(frozen=True, kw_only=True)
class DraftHeadSpec(ModelSpec):
    """It is sharded, quantized and given kernels like any model. Its vocabulary is the model's."""

    root: str  # of its modules in the checkpoint
    fc_states: int  # how many vectors of `hidden_size` its first matrix joins into one
    fc_norms: tuple[str, ...]  # the modules of the norms beside that matrix
    drafts: int  # in a step
    taps: tuple[int, ...] = ()  # the model's layers whose outputs it reads; none: the final states
    mask_token: int | None = None  # DFlash's
    # Drafts are drawn from rounded copies of the output head's first rows, of which this has the
    # numbers, the largest first. Without any, they are drawn from the output head itself.
    small_vocabularies: tuple[int, ...] = ()

    @property
    def small_heads(self) -> list[Product]:
        packing = Packing(_SMALL_HEAD_BITS, math.gcd(BLOCK, self.hidden_size))
        return [
            replace(self.head, name=f"head_of_{size}", outputs=size, packing=packing)
            for size in self.small_vocabularies
        ]

    @property
    def distinct_products(self) -> list[Product]:
        """A history needs no queries, so a dense QKV product also has a form without them."""
        products = super().distinct_products
        of_histories = [
            replace(each, name=each.name[1:], outputs=sum(each.stacked[1:3]), stacked=())
            for each in products
            if each.name.startswith("qkv") and not each.packing
        ]
        return [*products, *of_histories, *self.small_heads]


@dataclass(frozen=True)
class DraftHeadWeights(Weights):
    """The embedding and the output head are the model's own tensors."""

    fc: Tensor  # [hidden_size, fc_states * hidden_size], whole on every rank
    fc_norms: list[Norm]
    small_heads: list[RoundedHead]
