"""A backend's steps on one rank's share of the weights, with the collectives that join them.

Every rank ends each step with the same hidden states and logits, and so draws the same tokens.
Where the ranks' results are summed, loading has given the bias to rank 0 and zeros to the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.model.seam import Ops
from headrace.worker.model.weights import ExpertsWeights, Linear, MlpWeights, Norm


class ParallelOps:
    def __init__(self, own: Ops) -> None:
        self.own = own
        self._rank, self._ranks = distributed.get_rank(), distributed.get_world_size()
        self.norm_linear, self.norm_glu = own.norm_linear, own.norm_glu
        self.norm_add, self.tap, self.join, self.mask = own.norm_add, own.tap, own.join, own.mask
        self.penalize, self.draw, self.logprobs = own.penalize, own.draw, own.logprobs

    def embed(
        self, embedding: Tensor, scale: float, table: Tensor, places: Tensor, out: Tensor
    ) -> None:
        ids = table[places[:, ROW], places[:, POSITION]] - self._rank * len(embedding)
        own_ids = ids.clamp(0, len(embedding) - 1)
        out.copy_((embedding[own_ids] * scale).where((own_ids == ids)[:, None], 0))
        distributed.all_reduce(out)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        if linear.order is not None:  # its columns come from all over the inputs
            x = self._side_by_side(x)
        with _summed_into(residual) as update:
            self.own.linear_add(x, linear, update)

    def mlp_add(self, x: Tensor, mlp: MlpWeights, residual: Tensor) -> None:
        if mlp.down.order is not None:
            self.linear_add(self.norm_glu(x, mlp.norm, mlp.gate_up), mlp.down, residual)
            return
        with _summed_into(residual) as update:
            self.own.mlp_add(x, mlp, update)

    def experts_add(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, residual: Tensor
    ) -> None:
        """Every rank routes all tokens, and adds the results of the experts that it holds."""
        with _summed_into(residual) as update:
            self.own.experts_add(x, experts, places, update)

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        return self._side_by_side(self.own.logits(x, norm, head))

    def _side_by_side(self, own: Tensor) -> Tensor:
        stacked = own.new_empty(self._ranks, *own.shape)
        distributed.all_gather(list(stacked), own)
        return stacked.transpose(0, 1).flatten(1)


@contextmanager
def _summed_into(residual: Tensor) -> Iterator[Tensor]:
    """The ranks' updates are summed first, or each hop would round at the residual's size."""
    update = torch.zeros_like(residual)
    yield update
    distributed.all_reduce(update)
    residual += update
