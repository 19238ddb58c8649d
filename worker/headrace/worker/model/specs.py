"""A model as data. Loading, sharding, the KV pools and the kernels all follow from these specs."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.worker.base.packed import DiskFormat, Packing
from headrace.worker.model.rope import Rope


class Epilogue(enum.Enum):
    """What becomes of the sums. All but ADD also apply RMSNorm to the inputs first."""

    STORE = enum.auto()
    SWIGLU = enum.auto()
    ADD = enum.auto()  # to the residual
    LOGITS = enum.auto()  # stored in float32


@dataclass(frozen=True)
class Product:
    """A matrix multiplication of the model, with what is fused into it."""

    name: str
    epilogue: Epilogue
    outputs: int
    inputs: int
    norm_eps: float = 0.0
    bias: bool = False
    packing: Packing | None = None
    scale: float = 1.0  # multiplies the result of ADD or LOGITS, in float32
    stacked: tuple[int, ...] = ()  # the outputs of each matrix, if several are merged

    def weight_bytes(self, dense_itemsize: int) -> int:
        if self.packing:
            return self.packing.bytes(self.outputs, self.inputs)
        return self.outputs * self.inputs * dense_itemsize

    @property
    def defines(self) -> dict[str, int | float | str]:
        """For product.cuh."""
        return {
            "EPILOGUE": self.epilogue.name,
            "INPUTS": self.inputs,
            "NORM_EPS": self.norm_eps,
            "BIAS": int(self.bias),
            "OUT_SCALE": self.scale,
        }


class KvSpec(NamedTuple):
    """What a layer keeps for each token. Layers that agree on it share a pool."""

    heads: int
    head_dim: int
    fp8: bool


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int  # fewer than `heads` with GQA
    head_dim: int
    scale: float  # of the scores
    rope: Rope
    window: int | None = None  # a token attends to this many, itself included
    qk_norm_eps: float | None = None  # if set, each head of Q and K gets an RMSNorm
    qkv_bias: bool = False
    out_bias: bool = False
    fp8_kv: bool = False

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_dim, self.fp8_kv)

    def products(self, hidden: int) -> list[Product]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = Product("qkv", Epilogue.STORE, q + 2 * kv, hidden, stacked=(q, kv, kv))
        out = Product("out", Epilogue.ADD, hidden, q, bias=self.out_bias)
        return [replace(qkv, bias=self.qkv_bias), out]


@dataclass(frozen=True)
class MlpSpec:
    size: int
    bias: bool = False

    def products(self, hidden: int) -> list[Product]:
        halves = self.size, self.size
        gate_up = Product("gate_up", Epilogue.SWIGLU, sum(halves), hidden, stacked=halves)
        down = Product("down", Epilogue.ADD, hidden, self.size)
        return [replace(each, bias=self.bias) for each in (gate_up, down)]


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec  # mixes tokens, and so has a cache
    ffn: MlpSpec
    residual_scale: float = 1.0  # of what each of the two adds to the residual


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_head: bool
    context_len: int
    longest_context: int  # the most that --max-model-len may ask for
    dtype: str
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    stored: DiskFormat | None = None
    packing: Packing | None = None  # of the layers' matrices as they are served
    # The vocabulary, the heads and the MLPs above are this rank's equal share.
    rank: int = 0
    ranks: int = 1

    @property
    def mixers(self) -> list[AttentionSpec]:
        """Each distinct one, once."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers))

    @property
    def head(self) -> Product:
        sizes = self.vocab_size, self.hidden_size
        return Product("head", Epilogue.LOGITS, *sizes, self.norm_eps, scale=self.logit_scale)

    def products(self, layer: LayerSpec) -> list[Product]:
        scales = {Epilogue.ADD: layer.residual_scale}
        parts = layer.mixer.products(self.hidden_size) + layer.ffn.products(self.hidden_size)
        served = (replace(each, norm_eps=self.norm_eps, packing=self.packing) for each in parts)
        return [replace(each, scale=scales.get(each.epilogue, 1.0)) for each in served]

    @property
    def distinct_products(self) -> list[Product]:
        """With the head. Where layers differ, later products of one name get a number."""
        products = (each for layer in dict.fromkeys(self.layers) for each in self.products(layer))
        named: dict[str, Product] = {}
        for each in [*dict.fromkeys(products), self.head]:
            name = f"{each.name}_{len(named)}" if each.name in named else each.name
            named[name] = replace(each, name=name)
        return list(named.values())

    def with_layers(self, change: Callable[[LayerSpec], LayerSpec]) -> "ModelSpec":
        changed = {layer: change(layer) for layer in set(self.layers)}
        return replace(self, layers=tuple(changed[layer] for layer in self.layers))

    def with_mixers(self, change: Callable[[AttentionSpec], AttentionSpec]) -> "ModelSpec":
        return self.with_layers(lambda layer: replace(layer, mixer=change(layer.mixer)))


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls the model's modules."""

    embedding: str
    final_norm: str
    head: str
    layers: str
    # By our name for a product or a norm. A stacked product has a module for each part, or one.
    of_layer: dict[str, list[str]]

    def modules(self, layer: int, name: str) -> list[str]:
        return [f"{self.layers}.{layer}.{module}" for module in self.of_layer[name]]
