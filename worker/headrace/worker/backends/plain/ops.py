"""The decoder's steps in plain PyTorch."""

from torch import Tensor
from torch.nn import functional as F

from headrace.worker.backends.plain import sampling
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.model.weights import Linear, MlpWeights, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class PlainOps:
    def embed(
        self, embedding: Tensor, scale: float, table: Tensor, places: Tensor, out: Tensor
    ) -> None:
        out.copy_(embedding[table[places[:, ROW], places[:, POSITION]]] * scale)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        return F.linear(rms_norm(x, norm), linear.dense, linear.bias)

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        return swiglu(self.norm_linear(x, norm, gate_up))

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        residual.add_(F.linear(x, linear.dense, linear.bias), alpha=linear.scale)

    def mlp_add(self, x: Tensor, mlp: MlpWeights, residual: Tensor) -> None:
        self.linear_add(self.norm_swiglu(x, mlp.norm, mlp.gate_up), mlp.down, residual)

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        return self.norm_linear(x, norm, head).float() * head.scale

    penalize = staticmethod(sampling.penalize)
    draw = staticmethod(sampling.draw_tokens)
    logprobs = staticmethod(sampling.logprobs)
