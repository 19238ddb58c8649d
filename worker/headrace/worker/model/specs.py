"""A model as data. Loading, sharding, the KV pools and the kernels all follow from these specs."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from headrace.worker.base.packed import MXFP4, DiskFormat, Packing
from headrace.worker.model.rope import Rope

ROUTER, GATES = "router", "gates"  # the names of products that are never quantized


class Epilogue(enum.Enum):
    """What becomes of the sums. All but ADD also apply RMSNorm to the inputs first."""

    STORE = enum.auto()
    GLU = enum.auto()
    ADD = enum.auto()  # to the residual
    LOGITS = enum.auto()  # stored in float32


class Glu(NamedTuple):
    """A gated linear unit: gate * sigmoid(slope * gate + cubic * gate^3) * (up + up_offset)."""

    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float = 0.0  # unless 0, the gate is first clamped from above, and up from both sides


SWIGLU = Glu()
GEGLU = Glu(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # GELU's form with tanh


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
    glu: Glu = SWIGLU
    cap: float = 0.0  # unless 0, LOGITS become cap * tanh(logits / cap)
    experts: int = 0  # unless 0, there is a matrix for each, and a token uses only some

    @property
    def rows(self) -> int:
        """Of the tensor. Experts lie one below the other."""
        return self.outputs * (self.experts or 1)

    def weight_bytes(self, dense_itemsize: int) -> int:
        if self.packing:
            return self.packing.bytes(self.rows, self.inputs)
        return self.rows * self.inputs * dense_itemsize

    @property
    def defines(self) -> dict[str, int | float | str]:
        """For product.cuh."""
        return {
            "EPILOGUE": self.epilogue.name,
            "INPUTS": self.inputs,
            "NORM_EPS": self.norm_eps,
            "BIAS": int(self.bias),
            "OUT_SCALE": self.scale,
            "CAP": self.cap,
            **{f"GLU_{name.upper()}": value for name, value in self.glu._asdict().items()},
        }


class KvSpec(NamedTuple):
    """What a layer keeps for each token. Layers of one cache that agree on it share a pool."""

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
    rotary_dim: int | None = None  # if set, RoPE turns only a head's first features
    window: int | None = None  # a token attends to this many, itself included
    causal: bool = True  # if not, a speculative batch's tokens see all of their row's; no window
    qk_norm_eps: float | None = None  # if set, each head of Q and K gets an RMSNorm
    v_norm: bool = False  # so does V, with the same eps and no weights
    v_from_k: bool = False  # checkpoints have no matrix for V, so its rows repeat K's
    cap: float = 0.0  # unless 0, scaled scores become cap * tanh(scores / cap)
    sinks: bool = False  # each head has a learned score that takes mass, and has no value
    gated: bool = False  # a fourth part follows Q, K and V, and its sigmoid multiplies the result
    qkv_bias: bool = False
    out_bias: bool = False
    fp8_kv: bool = False
    kv_copies: int = 1  # how many ranks have each KV head

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_dim, self.fp8_kv)

    def products(self, hidden: int) -> list[Product]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = (q, kv, kv, q) if self.gated else (q, kv, kv)
        qkv = Product("qkv", Epilogue.STORE, sum(parts), hidden, stacked=parts)
        out = Product("out", Epilogue.ADD, hidden, q, bias=self.out_bias)
        return [replace(qkv, bias=self.qkv_bias), out]


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet, a recurrent mixer. backends/plain/recurrence.py has its mathematics."""

    key_heads: int  # each serves value_heads / key_heads adjacent value heads
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm_eps: float

    @property
    def channels(self) -> int:
        """Of the convolution: Q, K and V."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state_bytes(self, itemsize: int, log_tokens: int = 0) -> int:
        """A layer's, for one request: float32 matrices, the convolution's inputs, and any logs."""
        matrices = 4 * self.value_heads * self.key_dim * self.value_dim
        logs = self._log_bytes(log_tokens) if log_tokens else 0
        return matrices + itemsize * self.conv_width * self.channels + logs

    def traffic_bytes(self, itemsize: int, log_tokens: int) -> int:
        """What a decoded token reads and writes of that, on average."""
        if not log_tokens:
            return 2 * self.state_bytes(itemsize)
        # It reads 1 to `log_tokens` entries and writes one. A full log is flushed to its matrix.
        logs = self._log_bytes((1 + log_tokens) / 2 + 1)
        return self.state_bytes(itemsize) + logs + self.state_bytes(0) // log_tokens

    def _log_bytes(self, tokens: float) -> int:
        """Each head's has 128 bytes for its count and decays, and each token's key and update."""
        return self.value_heads * (128 + int(4 * tokens * (self.key_dim + self.value_dim)))

    def products(self, hidden: int, packed: bool) -> list[Product]:
        """Q, K, V and the output's gate Z; then each head's write strength, and its decay.

        Those last two are never served quantized, so with packed weights they stand apart.
        """
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        wide, narrow = (keys, keys, values, values), (self.value_heads,) * 2
        stacks = {"qkv": wide, GATES: narrow} if packed else {"qkv": wide + narrow}
        inputs = [
            Product(name, Epilogue.STORE, sum(parts), hidden, stacked=parts)
            for name, parts in stacks.items()
        ]
        return [*inputs, Product("out", Epilogue.ADD, hidden, values)]


@dataclass(frozen=True)
class MlpSpec:
    size: int
    bias: bool = False
    glu: Glu = SWIGLU

    def products(self, hidden: int) -> list[Product]:
        halves = self.size, self.size
        gate_up = Product(
            "gate_up", Epilogue.GLU, sum(halves), hidden, stacked=halves, glu=self.glu
        )
        down = Product("down", Epilogue.ADD, hidden, self.size)
        return [replace(each, bias=self.bias) for each in (gate_up, down)]


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts. A token's router logits choose its MLPs, and a softmax weighs them."""

    count: int
    chosen: int
    each: MlpSpec
    held: range  # this rank's experts (expert parallelism); the others add nothing here
    renormalize: bool = True  # the softmax is over the chosen logits, or else over all
    router_bias: bool = False
    router_norm: bool = False  # the router has a norm of its own, and not the experts'
    router_scale: float = 1.0  # of its logits
    expert_scales: bool = False  # each expert has a learned factor on its result
    # Every token also takes this one, weighed by the sigmoid of one more row of the router.
    shared: MlpSpec | None = None
    unquantized: frozenset[str] = frozenset()  # as in LayerSpec, of the routed experts' products

    def products(self, hidden: int) -> list[Product]:
        """The router's, and the two of the routed experts."""
        sizes = self.count + bool(self.shared), hidden
        router = Product(ROUTER, Epilogue.LOGITS, *sizes, scale=self.router_scale)
        return [
            replace(router, bias=self.router_bias),
            *(
                replace(each, name=f"experts_{each.name}", experts=len(self.held))
                for each in self.each.products(hidden)
            ),
        ]

    def share_read(self, tokens: int) -> float:
        """The share of the experts that so many tokens are expected to choose, if all are alike."""
        return 1 - (1 - self.chosen / self.count) ** tokens


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaNetSpec  # mixes tokens, and so has a cache
    # The ffn is either of these, or the sum of both.
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None
    residual_scale: float = 1.0  # of what the mixer and the ffn add to the residual
    # What they add first gets an RMSNorm. So do the two parts of an ffn, before their sum.
    post_norms: bool = False
    scaled_output: bool = False  # a learned factor then multiplies the residual
    unquantized: frozenset[str] = frozenset()  # products that a quantized checkpoint leaves dense

    def __post_init__(self) -> None:
        assert self.post_norms or not (self.scaled_output or (self.mlp and self.experts))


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
    has_head: bool = True  # an embedding model has none, and is served as if it were tied
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    stored: DiskFormat | None = None
    packing: Packing | None = None  # of the layers' matrices as they are served
    # The vocabulary, the heads, the MLPs and the held experts above are this rank's share.
    rank: int = 0
    ranks: int = 1

    @property
    def attention_kinds(self) -> list[AttentionSpec]:
        distinct = dict.fromkeys(layer.mixer for layer in self.layers)
        return [each for each in distinct if isinstance(each, AttentionSpec)]

    @property
    def recurrent(self) -> DeltaNetSpec | None:
        """The recurrent layers are all alike."""
        mixers = (layer.mixer for layer in self.layers)
        return next((each for each in mixers if isinstance(each, DeltaNetSpec)), None)

    @property
    def head(self) -> Product:
        head = Product("head", Epilogue.LOGITS, self.vocab_size, self.hidden_size, self.norm_eps)
        return replace(head, scale=self.logit_scale, cap=self.logit_cap)

    def products(self, layer: LayerSpec) -> list[Product]:
        def served(each: Product) -> Product:
            packed = each.experts or (each.name not in (ROUTER, GATES) and self.packing != MXFP4)
            scale = layer.residual_scale if each.epilogue is Epilogue.ADD else each.scale
            unquantized = (experts if each.experts and experts else layer).unquantized
            packing = self.packing if packed and each.name not in unquantized else None
            return replace(each, norm_eps=self.norm_eps, packing=packing, scale=scale)

        hidden, mixer, experts = self.hidden_size, layer.mixer, layer.experts
        if isinstance(mixer, DeltaNetSpec):
            products = mixer.products(hidden, bool(self.packing) and "qkv" not in layer.unquantized)
        else:
            products = mixer.products(hidden)
        products += layer.mlp.products(hidden) if layer.mlp else []
        if experts:
            shared = experts.shared.products(hidden) if experts.shared else []
            products += [replace(each, name=f"shared_{each.name}") for each in shared]
            products += experts.products(hidden)
        return [*map(served, products)]

    @property
    def distinct_products(self) -> list[Product]:
        """With the head, and without experts or routers. Later ones of one name get a number."""
        every = (each for layer in dict.fromkeys(self.layers) for each in self.products(layer))
        products = (each for each in every if not each.experts and each.name != ROUTER)
        named: dict[str, Product] = {}
        for each in [*dict.fromkeys(products), self.head]:
            name = f"{each.name}_{len(named)}" if each.name in named else each.name
            named[name] = replace(each, name=name)
        return list(named.values())

    @property
    def distinct_experts(self) -> dict[ExpertsSpec, tuple[Product, ...]]:
        """With the products of each: the router's, and the experts' two."""
        layers = dict.fromkeys(self.layers)
        return {each.experts: tuple(self.products(each)[-3:]) for each in layers if each.experts}

    def with_layers(self, change: Callable[[LayerSpec], LayerSpec]) -> "ModelSpec":
        changed = {layer: change(layer) for layer in set(self.layers)}
        return replace(self, layers=tuple(changed[layer] for layer in self.layers))

    def with_attention(self, change: Callable[[AttentionSpec], AttentionSpec]) -> "ModelSpec":
        """Changes each kind of attention."""
        kinds = self.attention_kinds
        changed: dict[object, AttentionSpec] = {each: change(each) for each in kinds}
        return self.with_layers(
            lambda each: replace(each, mixer=changed.get(each.mixer, each.mixer))
        )


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls the model's modules, and how it holds their tensors."""

    root: str  # empty where the decoder was saved by itself
    head: str
    # By our name for a product, a norm or a vector. A stacked product has a module for each part,
    # or its first holds several. If each expert has its own, {} stands for its number.
    of_layer: dict[str, list[str]]
    of_recurrent: dict[str, list[str]] = field(default_factory=dict)  # what differs in such layers
    by_key_head: bool = False  # the rows of their fused matrices are grouped so, and then by part
    skipped: tuple[str, ...] = ()  # the beginnings of names that text has no use for
    norm_offset: float = 0.0  # a norm multiplies by its stored weight plus this
    interleaved_experts: bool = False  # the rows of their gate and up alternate
    transposed_experts: bool = False  # unquantized, they are [experts, inputs, outputs]

    @property
    def embedding(self) -> str:
        return f"{self.root}.embed_tokens".removeprefix(".")

    @property
    def layers(self) -> str:
        return f"{self.root}.layers".removeprefix(".")

    @property
    def final_norm(self) -> str:
        return f"{self.root}.norm".removeprefix(".")

    def modules(self, layer: int, name: str) -> list[str]:
        return [f"{self.layers}.{layer}.{module}" for module in self.of_layer[name]]

    def within(self, layer: LayerSpec) -> "Names":
        is_recurrent = isinstance(layer.mixer, DeltaNetSpec)
        return self.with_modules(**self.of_recurrent) if is_recurrent else self

    def with_modules(self, **of_layer: list[str]) -> "Names":
        return replace(self, of_layer=self.of_layer | of_layer)
