"""The metrics of a server with --admin."""

from collections.abc import Iterator
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.v1 import admin_pb2 as api


class Controlled(Protocol):
    state: api.ServerState.ValueType
    updates: int
    broken_updates: int

    @property
    def weights_version(self) -> str: ...
    @property
    def held(self) -> int: ...


class AdminCollector(Collector):
    def __init__(self, prefix: str, model_name: str, control: Controlled) -> None:
        self._prefix, self._model_name, self._control = prefix, model_name, control

    def collect(self) -> Iterator[Metric]:
        control, gauge, counter = self._control, GaugeMetricFamily, CounterMetricFamily
        states = {
            (name.removeprefix("SERVER_STATE_").lower(),): value == control.state
            for name, value in api.ServerState.items()
            if value
        }
        version = {(control.weights_version,): 1}
        updates = {("done",): control.updates, ("broken_off",): control.broken_updates}
        for kind, name, about, labels, series in (
            (gauge, "server_state", "1 for the state that it is in", ["state"], states),
            (gauge, "weights_info", "Names the weights in use", ["version"], version),
            (counter, "weight_updates", "Updates that passed their check", ["outcome"], updates),
            (gauge, "num_requests_held", "Requests that came in a pause", [], {(): control.held}),
        ):
            family = kind(self._prefix + name, about, labels=["model_name", *labels])
            for values, value in series.items():
                family.add_metric([self._model_name, *values], value)
            yield family
