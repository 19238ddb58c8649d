"""Specializes what comes before and after the experts' products: route.cu and combine.cu."""

from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.batch import PLACE_FIELDS, ROW
from headrace.worker.kernels.experts.routing import Routing
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.specs import ExpertsSpec, Product
from headrace.worker.model.weights import ExpertsWeights

_THREADS = 256
_CLUSTER = 8  # blocks, and tokens
_TILE = 16  # experts
_MOST_HELD_WEIGHTS = 72 << 10  # that a block's registers take
_COMBINE_THREADS = 128


class Route:
    most_tokens = 128  # beyond these, each cluster reading the router again costs too much

    def __init__(self, router: Product, spec: ExpertsSpec, spare_row: int) -> None:
        assert not (spec.shared and spec.router_norm)
        defines = {
            **router.defines,
            "COUNT": spec.count,
            "CHOSEN": spec.chosen,
            "EXPERTS": len(spec.held),
            "FIRST_HELD": spec.held.start,
            "RENORMALIZE": int(spec.renormalize),
            "EXPERT_SCALES": int(spec.expert_scales),
            "SHARED_EXPERT": int(bool(spec.shared)),
            "PLACE_FIELDS": PLACE_FIELDS,
            "ROW": ROW,
            "SPARE_ROW": spare_row,
        }
        shared_bytes = 32 * _TILE * ceil_div(spec.count, _TILE) + 80
        self._kernel = Kernel("route.cu", "route", defines, _THREADS, shared_bytes)

    @staticmethod
    def covers(router: Product, spec: ExpertsSpec) -> bool:
        rows = _TILE * ceil_div(spec.count, _TILE * _CLUSTER)
        return (
            rows * router.inputs <= _MOST_HELD_WEIGHTS and spec.count <= 512 and spec.chosen <= 32
        )

    def __call__(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, routing: Routing
    ) -> Tensor:
        """Fills the routing, and returns the experts' input."""
        normed, router = x.new_empty(x.shape), experts.router
        self._kernel.launch(
            ceil_div(len(x), _CLUSTER) * _CLUSTER,
            *(x, experts.router_norm.weight, router.dense, router.bias),
            *(experts.norm.weight, experts.scales, places, normed),
            *(routing.counts, routing.members, routing.picks, routing.weights),
            *(routing.shared, routing.shared_weights, len(x)),
            cluster=_CLUSTER,
        )
        return normed


class Combine:
    def __init__(self, down: Product, spec: ExpertsSpec) -> None:
        defines = {"SIZE": down.outputs, "OUT_SCALE": down.scale, "THREADS": _COMBINE_THREADS}
        defines |= {"CHOSEN": spec.chosen, "EXPERTS": len(spec.held)}
        self._kernel = Kernel("combine.cu", "combine", defines, _COMBINE_THREADS, 0)

    def __call__(
        self, results: Tensor, routing: Routing, residual: Tensor, least_blocks: int
    ) -> None:
        self._kernel.launch(
            max(ceil_div(residual.numel(), 8 * _COMBINE_THREADS), least_blocks),
            *(results, routing.counts, routing.starts, routing.picks, routing.weights),
            *(routing.shared, routing.shared_weights, residual, len(residual)),
        )
