"""The decoder's tensors."""

from dataclasses import dataclass

from torch import Tensor

from headrace.worker.base.packed import Packed


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Linear:
    weight: Tensor | Packed  # [outputs, inputs]
    bias: Tensor | None = None

    @property
    def order(self) -> Tensor | None:
        """Of the inputs, if the columns have another. A norm in front has its weights so too."""
        return self.weight.order if isinstance(self.weight, Packed) else None

    @property
    def dense(self) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear  # the rows of Q, then K, then V
    qk_norms: tuple[Norm, Norm] | None
    out: Linear
    mlp_norm: Norm
    gate_up: Linear  # the rows of the gate, then up
    down: Linear


MATRICES = ("qkv", "out", "gate_up", "down")  # Layer's fields that are Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    @property
    def step_bytes(self) -> int:
        """The matrices that every step reads."""
        linears = [getattr(layer, name) for layer in self.layers for name in MATRICES]
        return sum(linear.weight.nbytes for linear in [*linears, self.head])
