"""The decoder's tensors."""

from dataclasses import dataclass

from torch import Tensor

from headrace.worker.base.packed import Packed
from headrace.worker.model.specs import LayerSpec


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    eps: float


QkNorms = tuple[Norm, Norm] | None  # for each head of Q, and of K


@dataclass(frozen=True)
class Linear:
    weight: Tensor | Packed  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0  # as in its Product

    @property
    def order(self) -> Tensor | None:
        """GPTQ's activation order of the columns. The norm in front is permuted to match."""
        return self.weight.order if isinstance(self.weight, Packed) else None

    @property
    def dense(self) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight


@dataclass(frozen=True)
class AttentionWeights:
    norm: Norm
    qkv: Linear  # the rows of Q, then K, then V
    qk_norms: QkNorms
    out: Linear


@dataclass(frozen=True)
class MlpWeights:
    norm: Norm
    gate_up: Linear  # the rows of the gate, then up
    down: Linear


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    mixer: AttentionWeights
    ffn: MlpWeights

    @property
    def linears(self) -> dict[str, Linear]:
        """By their products' names."""
        fields = vars(self.mixer) | vars(self.ffn)
        return {name: each for name, each in fields.items() if isinstance(each, Linear)}

    @property
    def norms(self) -> dict[str, Norm]:
        of_heads = zip(("q_norm", "k_norm"), self.mixer.qk_norms or (), strict=False)
        return {"mixer_norm": self.mixer.norm, "ffn_norm": self.ffn.norm, **dict(of_heads)}


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    @property
    def step_bytes(self) -> int:
        """The size of the matrices that every step reads."""
        linears = [each for layer in self.layers for each in layer.linears.values()]
        return sum(linear.weight.nbytes for linear in [*linears, self.head])
