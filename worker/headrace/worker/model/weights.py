"""The decoder's tensors."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from headrace.worker.base.packed import Packed
from headrace.worker.model.specs import SWIGLU, ExpertsSpec, Glu, LayerSpec


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    eps: float


QkNorms = tuple[Norm, Norm] | None  # for each head of Q, and of K


@dataclass(frozen=True)
class Linear:
    weight: Tensor | Packed  # [rows, inputs]
    bias: Tensor | None = None  # [rows]
    # As in its Product.
    scale: float = 1.0
    glu: Glu = SWIGLU
    cap: float = 0.0

    @property
    def order(self) -> Tensor | None:
        """GPTQ's activation order of the columns. The norm in front is permuted to match."""
        return self.weight.order if isinstance(self.weight, Packed) else None

    @property
    def dense(self) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight


# A rounded head's tokens fall into so many classes, by their ids' remainders.
RESCORED = 256


@dataclass(frozen=True, kw_only=True)
class RoundedHead(Linear):
    """A cheap copy of the output head's first rows. The best logit of each class is made exact."""

    exact: Tensor


@dataclass(frozen=True)
class HeadWeights:
    """What attention itself needs, between its two products."""

    qk_norms: QkNorms = None
    sinks: Tensor | None = None  # [heads]


@dataclass(frozen=True)
class AttentionWeights:
    norm: Norm
    qkv: Linear  # the rows of Q, then K, then V, then any gates
    heads: HeadWeights
    out: Linear


@dataclass(frozen=True, eq=False)
class DeltaWeights:
    """What the recurrence itself needs, between its products."""

    conv: Tensor  # [conv_width, channels], the oldest token's row first
    log_rates: Tensor  # float32 [value_heads]: `A_log`
    step_bias: Tensor  # float32 [value_heads]: `dt_bias`
    norm: Norm  # of each head's result


@dataclass(frozen=True)
class DeltaNetWeights:
    norm: Norm
    qkv: Linear  # its rows are as DeltaNetSpec stacks them
    gates: Linear | None
    heads: DeltaWeights
    out: Linear


@dataclass(frozen=True)
class MlpWeights:
    norm: Norm
    gate_up: Linear  # the rows of the gate, then up
    down: Linear


@dataclass(frozen=True)
class ExpertsWeights:
    spec: ExpertsSpec
    router_norm: Norm  # `norm` itself, unless the spec has another
    router: Linear
    norm: Norm
    # The held experts, one below the other, each laid out as in MlpWeights.
    gate_up: Linear
    down: Linear
    scales: Tensor | None = None  # [count]
    shared: MlpWeights | None = None  # its norm is `norm`


@dataclass(frozen=True)
class PostNorm:
    """residual = (residual + norm(the sum of the updates)) * scale."""

    norm: Norm
    of_updates: tuple[Norm, ...] = ()  # if there are two updates, each is first normed by itself
    scale: Tensor | None = None  # [1]


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    mixer: AttentionWeights | DeltaNetWeights
    mlp: MlpWeights | None
    experts: ExpertsWeights | None = None
    post_norms: tuple[PostNorm, PostNorm] | None = None  # of the mixer, and of the ffn

    @property
    def linears(self) -> dict[str, Linear]:
        """By their products' names."""
        named = {"qkv": self.mixer.qkv, "out": self.mixer.out}
        if isinstance(self.mixer, DeltaNetWeights) and self.mixer.gates:
            named["gates"] = self.mixer.gates
        if mlp := self.mlp:
            named |= {"gate_up": mlp.gate_up, "down": mlp.down}
        if experts := self.experts:
            named |= {"router": experts.router, "experts_gate_up": experts.gate_up}
            named |= {"experts_down": experts.down}
            if shared := experts.shared:
                named |= {"shared_gate_up": shared.gate_up, "shared_down": shared.down}
        return named

    @property
    def norms(self) -> dict[str, Norm]:
        named = {"mixer_norm": self.mixer.norm}
        if isinstance(heads := self.mixer.heads, DeltaWeights):
            named["result_norm"] = heads.norm
        else:
            named |= zip(("q_norm", "k_norm"), heads.qk_norms or (), strict=False)
        if self.mlp:
            named["mlp_norm"] = self.mlp.norm
        if experts := self.experts:
            named["experts_norm"] = experts.norm
            named |= {"router_norm": experts.router_norm} if experts.spec.router_norm else {}
        if self.post_norms:
            of_mixer, of_ffn = self.post_norms
            named |= {"post_mixer_norm": of_mixer.norm, "post_ffn_norm": of_ffn.norm}
            named |= zip(("post_mlp_norm", "post_experts_norm"), of_ffn.of_updates, strict=False)
        return named

    @property
    def vectors(self) -> dict[str, Tensor]:
        """The tensors that belong to no product, no norm and no recurrence."""
        heads = self.mixer.heads
        named = {
            "sinks": heads.sinks if isinstance(heads, HeadWeights) else None,
            "expert_scales": self.experts.scales if self.experts else None,
            "output_scale": self.post_norms[1].scale if self.post_norms else None,
        }
        return {name: each for name, each in named.items() if each is not None}


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    def step_bytes(self, tokens: int = 1) -> int:
        """The size of the matrices that a step reads, if its tokens spread evenly over experts."""
        every_matrix, of_experts = self._bytes
        unread = sum(size * (1 - spec.share_read(tokens)) for spec, size in of_experts.items())
        return every_matrix - round(unread)

    @cached_property
    def _bytes(self) -> tuple[int, Counter[ExpertsSpec]]:
        linears = [each for layer in self.layers for each in layer.linears.values()]
        of_experts: Counter[ExpertsSpec] = Counter()
        for each in filter(None, (layer.experts for layer in self.layers)):
            of_experts[each.spec] += each.gate_up.weight.nbytes + each.down.weight.nbytes
        return sum(linear.weight.nbytes for linear in [*linears, self.head]), of_experts
