"""Products with LoRA adapters, in plain PyTorch."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from headrace.wire.adapters import NO_ADAPTER
from headrace.worker.backends.plain.ops import glu, rms_norm
from headrace.worker.model.adapters import Routes, Stack
from headrace.worker.model.seam import Ops
from headrace.worker.model.weights import Linear, Norm


def add_low_rank(x: Tensor, stack: Stack, routes: Routes, scale: float, out: Tensor) -> None:
    """out += scale * B A x, with each token's own adapter."""
    for tile in routes.tiles(len(x)):
        slot, tokens = int(tile[0]), tile[1:][tile[1:] >= 0]
        if slot == NO_ADAPTER or not (used := int(stack.used[slot])):
            continue
        a, b = (each[slot, :used].to(x.dtype) for each in (stack.a, stack.b))
        shrunk = torch.einsum("ti,spri->ptsr", x[tokens], a)
        for part, (start, end) in zip(shrunk, pairwise(stack.bounds.tolist()), strict=True):
            out[tokens, start:end] += scale * torch.einsum("tsr,sor->to", part, b[:, start:end])


@dataclass(frozen=True)
class PlainLora:
    own: Ops
    routes: Routes

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, stack: Stack) -> Tensor:
        out = self.own.norm_linear(x, norm, linear)
        add_low_rank(rms_norm(x, norm), stack, self.routes, 1.0, out)
        return out

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear, stack: Stack) -> Tensor:
        return glu(self.norm_linear(x, norm, gate_up, stack), gate_up.glu)

    def linear_add(self, x: Tensor, linear: Linear, stack: Stack, residual: Tensor) -> None:
        self.own.linear_add(x, linear, residual)
        add_low_rank(x, stack, self.routes, linear.scale, residual)
