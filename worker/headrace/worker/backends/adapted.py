"""A backend's steps, with LoRA on the products of the batches that have adapters."""

from typing import Any

from torch import Tensor

from headrace.worker.model.adapters import LoraOps, Stack
from headrace.worker.model.seam import Ops
from headrace.worker.model.weights import Linear, MlpWeights, Norm


class AdaptedOps:
    """Unless it is `active`, it launches just what the backend itself would."""

    def __init__(self, own: Ops, lora: LoraOps, stacks: dict[int, Stack]) -> None:
        self._own, self._lora, self._stacks = own, lora, stacks
        self.active = False
        self.launches = 0  # of products that have a stack, whether active or not

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        if stack := self._stack(linear):
            return self._lora.norm_linear(x, norm, linear, stack)
        return self._own.norm_linear(x, norm, linear)

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        if stack := self._stack(gate_up):
            return self._lora.norm_glu(x, norm, gate_up, stack)
        return self._own.norm_glu(x, norm, gate_up)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        if stack := self._stack(linear):
            self._lora.linear_add(x, linear, stack, residual)
        else:
            self._own.linear_add(x, linear, residual)

    def mlp_add(self, x: Tensor, mlp: MlpWeights, residual: Tensor) -> None:
        if self._stack(mlp.down):
            self.linear_add(self.norm_glu(x, mlp.norm, mlp.gate_up), mlp.down, residual)
        else:
            self._own.mlp_add(x, mlp, residual)

    def _stack(self, linear: Linear) -> Stack | None:
        stack = self._stacks.get(id(linear))
        self.launches += stack is not None
        return stack if self.active else None
