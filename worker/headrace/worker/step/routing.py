"""Tells the kernels which adapter each token takes, and keeps graphs with and without adapters."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from headrace.wire.adapters import NO_ADAPTER
from headrace.worker.backends.adapted import AdaptedOps
from headrace.worker.base.batch import ROW, Batch
from headrace.worker.model.adapters import Routes
from headrace.worker.step.graphs import Graphs
from headrace.worker.step.tables import Tables


@dataclass(frozen=True)
class Routing:
    ops: AdaptedOps
    routes: Routes
    tables: Tables

    def stage(self, batch: Batch) -> None:
        slots = self.tables.adapter_slots[batch.places[:, ROW]]
        self.ops.active = bool(slots.max() != NO_ADAPTER)
        if self.ops.active:
            self.routes.stage(slots)


class RoutedGraphs(Graphs):
    """Whatever launches a product that adapters can change gets a second graph, with them."""

    def __init__(self, routing: Routing) -> None:
        super().__init__(routing.tables.device, routing.tables.limits)
        self._routing, self._ops = routing, routing.ops
        self._adapted = Graphs(routing.tables.device, routing.tables.limits)

    def capture(self, launch: Callable[..., None], *shape: Hashable) -> None:
        launches, self._ops.active = self._ops.launches, False
        super().capture(launch, *shape)
        if self._ops.launches > launches:
            self._routing.routes.clear()
            self._ops.active = True
            self._adapted.capture(launch, *shape)
            self._ops.active = False

    def run(self, launch: Callable[..., None], *shape: Hashable) -> None:
        if self._ops.active and self._adapted.has(launch, *shape):
            self._adapted.run(launch, *shape)
        else:
            super().run(launch, *shape)

    def clear(self) -> None:
        super().clear()
        self._adapted.clear()
