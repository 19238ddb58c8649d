"""A layer's experts on a GPU: routing, two grouped products, and the sum of their results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from headrace.worker.base.packed import Packed
from headrace.worker.kernels import fused
from headrace.worker.kernels.experts import general, tiled
from headrace.worker.kernels.experts.ends import Combine, Route
from headrace.worker.kernels.experts.grouped_matmul import GroupedMatmul, fitted_tilings
from headrace.worker.kernels.experts.routing import Routing
from headrace.worker.kernels.runtime.target import HOPPER, Target
from headrace.worker.loading.experts import ArrangedExperts
from headrace.worker.model.specs import ExpertsSpec, Product
from headrace.worker.model.weights import ExpertsWeights, MlpWeights

MlpAdd = Callable[[Tensor, MlpWeights, Tensor], None]  # as in the seam


@dataclass(frozen=True)
class TiledExperts(ArrangedExperts):
    """For HopperExperts."""

    # Tiled copies of the shared expert's two matrices, if it can go with the others.
    shared_tiles: tuple[tuple[Product, Tensor], ...] = ()

    @classmethod
    def of(cls, experts: ExpertsWeights, *products: Product, with_shared: bool) -> "TiledExperts":
        pairs = zip((experts.gate_up, experts.down), products, strict=True)
        gate_up, down = (replace(each, weight=tiled.tiled(each.weight, of)) for each, of in pairs)
        copies = _tiled_shared(experts, products) if with_shared else []
        fields = vars(replace(experts, gate_up=gate_up, down=down))
        return cls(**fields, shared_tiles=tuple(zip(products, copies, strict=False)))

    def follow_shared(self) -> None:
        if self.shared_tiles:
            products, copies = zip(*self.shared_tiles, strict=True)
            for copy, new in zip(copies, _tiled_shared(self, products), strict=True):
                copy.copy_(new)

    def arrange(self, matrices: Tensor | Packed, product: Product) -> Tensor:
        return tiled.tiled(matrices, product)


class GeneralExperts:
    def __init__(self, spare_row: int) -> None:
        self._spare_row = spare_row

    def add(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, residual: Tensor, mlp_add: MlpAdd
    ) -> None:
        routing = _new_routing(x, experts.spec)
        normed = self.route(x, experts, places, routing)
        _add_shared(x, experts, routing, mlp_add)
        activated = general.product(normed, experts.gate_up, routing, first=True)
        results = general.product(activated, experts.down, routing, first=False)
        general.combine(results, routing, experts.down.scale, residual)

    def route(self, x: Tensor, experts: ExpertsWeights, places: Tensor, routing: Routing) -> Tensor:
        """Fills the routing, and returns the experts' input."""
        for_router = normed = fused.rms_norm(x, experts.norm)
        if experts.spec.router_norm:
            for_router = fused.rms_norm(x, experts.router_norm)
        # A shared expert's gate goes apart, since cuBLAS takes ten times as long over an odd width.
        parts = experts.router.dense.split(experts.spec.count)
        logits, *gate = (torch.mm(for_router, each.T, out_dtype=torch.float32) for each in parts)
        general.choose(logits, gate[0] if gate else None, experts, places, self._spare_row, routing)
        return normed


class HopperExperts:
    # In these batches a shared expert goes with the others, and so costs no launches of its own.
    grouped_shared_tokens = range(1, 1 << 30)

    def __init__(
        self,
        spec: ExpertsSpec,
        products: tuple[Product, ...],
        spare_row: int,
        sm_count: int,
        target: Target = HOPPER,
    ) -> None:
        router, gate_up, down = products
        self.spec, self._general = spec, GeneralExperts(spare_row)
        self._route = Route(router, spec, spare_row) if Route.covers(router, spec) else None
        if gate_up.packing:  # then the GEMV is faster for a lone token
            self.grouped_shared_tokens = self.grouped_shared_tokens[1:]
        lone = spec.shared == spec.each and 1 in self.grouped_shared_tokens
        self.gate_up, self.down = (
            GroupedMatmul(each, spec, fitted_tilings(each, spec, sm_count, lone), sm_count, target)
            for each in (gate_up, down)
        )
        self._combine = Combine(down, spec)

    @staticmethod
    def covers(products: tuple[Product, ...]) -> bool:
        return all(tiled.can_tile(each) for each in products if each.experts)

    def arranged(self, experts: ExpertsWeights) -> ExpertsWeights:
        """Tiled, unless the checkpoint left these unquantized."""
        pairs = (experts.gate_up, self.gate_up.product), (experts.down, self.down.product)
        if any(isinstance(each.weight, Packed) != bool(of.packing) for each, of in pairs):
            return experts
        products = self.gate_up.product, self.down.product
        with_shared = bool(self.grouped_shared_tokens) and _shared_is_alike(experts, products)
        return TiledExperts.of(experts, *products, with_shared=with_shared)

    def add(
        self, x: Tensor, experts: TiledExperts, places: Tensor, residual: Tensor, mlp_add: MlpAdd
    ) -> None:
        routing = _new_routing(x, experts.spec)
        first = second = None
        if experts.shared_tiles and len(x) in self.grouped_shared_tokens:
            (_, first), (_, second) = experts.shared_tiles
            routing = routing._replace(shared=None)  # the second product brings its rows
        ours = self._route
        route = ours if ours and len(x) <= ours.most_tokens else self._general.route
        normed = route(x, experts, places, routing)
        _add_shared(x, experts, routing, mlp_add)  # here, so that memory is busy while it runs
        just_routed = not experts.shared or first is not None
        activated = self.gate_up(normed, experts.gate_up, routing, just_routed, first)
        results = self.down(activated, experts.down, routing, False, second)
        if second is not None:
            routing = routing._replace(shared=results[-len(x) :])
        self._combine(results, routing, residual, self.down.spare_places(len(x)))


def _shared_is_alike(experts: ExpertsWeights, products: tuple[Product, ...]) -> bool:
    """Whether the kernels of the routed experts can take the shared one."""
    if not experts.shared or experts.spec.shared != experts.spec.each:
        return False
    return all(
        (each.weight.packing if isinstance(each.weight, Packed) else None) == of.packing
        and (each.bias is None and each.order is None and each.scale == 1)
        for each, of in zip((experts.shared.gate_up, experts.shared.down), products, strict=True)
    )


def _tiled_shared(experts: ExpertsWeights, products: tuple[Product, ...]) -> list[Tensor]:
    assert experts.shared
    pairs = zip((experts.shared.gate_up, experts.shared.down), products, strict=True)
    return [tiled.tiled(each.weight, of) for each, of in pairs]


def _add_shared(x: Tensor, experts: ExpertsWeights, routing: Routing, mlp_add: MlpAdd) -> None:
    if experts.shared and routing.shared is not None:
        mlp_add(x, experts.shared, routing.shared)


def _new_routing(x: Tensor, spec: ExpertsSpec) -> Routing:
    return Routing.empty(_counts(x.device, len(spec.held)), spec, x)


@cache
def _counts(device: torch.device, held: int) -> Tensor:
    return torch.zeros(held, dtype=torch.int32, device=device)
