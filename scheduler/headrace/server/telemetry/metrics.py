"""The Prometheus metrics. A name is vLLM's wherever the meaning is the same."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CollectorRegistry, CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.server.refusal import Status
from headrace.wire.messages import Load, Report
from headrace.wire.plan import CacheSpec, Capacity, Failure

_LATENCY_S = (
    *(0.001, 0.002, 0.003, 0.004, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1),
    *(0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 30, 60, 120, 300, 600),
)
_OVERHEAD_S = (25e-6, 50e-6, 100e-6, 200e-6, 300e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.1)
_REQUESTS = tuple(2**power for power in range(12))
_TOKENS = tuple(2**power for power in range(18))
_FINISH_REASONS = ["stop", "length", "tool_calls"]
_FAILURES = [status.name for status in Status if status is not Status.OK]


class Metrics(Collector):
    def __init__(self, prefix: str, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.prefix = prefix
        self.model_name = model_name
        counter, counters, histogram = self._counter, self._counters, self._histogram
        self.is_ready: Callable[[], bool] = lambda: False

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens read, cached ones included")
        self.generation_tokens = counter("generation_tokens", "Tokens generated")
        self._non_finite = counter("non_finite_requests", "Requests whose logits were not finite")
        self.successes = counters(
            "request_success", "Answers completed", "finished_reason", _FINISH_REASONS
        )
        self.failures = counters(
            "request_failure", "Generate calls that failed", "status", _FAILURES
        )

        self.queue_time = histogram("request_queue_time_seconds", "From arrival to first running")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token")
        self.inter_token = histogram("inter_token_latency_seconds", "Between a request's tokens")
        self.request_time = histogram("e2e_request_latency_seconds", "From arrival to last token")
        self.prompt_size = histogram("request_prompt_tokens", "Tokens in a prompt", _TOKENS)
        self.answer_size = histogram("request_generation_tokens", "Tokens in an answer", _TOKENS)

        self._step_time = histogram("step_time_seconds", "A step's time on the device")
        self._scheduler_time = histogram(
            "scheduler_time_seconds", "The scheduler's time for a step", _OVERHEAD_S
        )
        self._step_requests = histogram("step_requests", "Requests in a step's batch", _REQUESTS)
        self._step_tokens = histogram("step_tokens", "Tokens computed in a step", _TOKENS)
        self._bytes_read = counter("step_read_bytes", "Weights and KV that steps had to read")

        self._load = Load()
        self._capacity = Capacity(0, 0, 0, 0, 0, (CacheSpec(None, 0),))  # until the worker is warm
        self._max_waiting = 0
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def watch_process(self, name: str, pid: int) -> None:
        """Adds the standard CPU and memory metrics of a child, as NAME_process_*."""
        ProcessCollector(namespace=name, pid=lambda: pid, registry=self.registry)

    def record_limits(self, capacity: Capacity, max_waiting: int) -> None:
        self._capacity, self._max_waiting = capacity, max_waiting

    def record_report(self, report: Report) -> None:
        self._load = report.load
        if failed := report.events.failed:
            self._non_finite.inc([*failed.values()].count(Failure.NOT_FINITE))
        if step := report.step:
            self._step_time.observe(step.step_s)
            self._scheduler_time.observe(step.scheduler_s)
            self._step_requests.observe(step.requests)
            self._step_tokens.observe(step.tokens)
            self._bytes_read.inc(step.bytes_read)

    def collect(self) -> Iterator[Metric]:
        """Publishes the limits, and the scheduler's latest gauges and totals as they are."""
        load, capacity = self._load, self._capacity
        pool_tokens = capacity.kv_blocks * capacity.block_size
        queried, host_hits = load.cache_queried_tokens, load.host_hit_tokens
        slots, missed = (
            capacity.states.blocks if capacity.states else 0,
            load.snapshot_missed_tokens,
        )
        readings = [
            (
                "ready",
                "1 while serving, 0 while loading, draining or without weights",
                self.is_ready(),
            ),
            ("num_requests_running", "Requests in the batch", load.running),
            ("num_requests_waiting", "Requests in the queue", load.waiting),
            ("max_requests_running", "Most requests in a batch", capacity.max_running),
            ("max_requests_waiting", "Most requests in the queue", self._max_waiting),
            ("kv_cache_usage_perc", "Share of KV blocks held by live requests", load.kv_usage),
            ("kv_cache_capacity_tokens", "Tokens that the KV pool holds", pool_tokens),
            ("host_cache_usage_perc", "Share of the host's KV blocks in use", load.host_usage),
            ("state_cache_usage_perc", "Share of state slots held by requests", load.state_usage),
            ("state_cache_capacity_slots", "Recurrent states that their pool holds", slots),
            ("state_cache_snapshots", "Snapshots of states in that pool", load.snapshots),
            ("state_cache_missed_tokens_total", "Tokens with cached KV but no snapshot", missed),
            ("num_preemptions_total", "Requests preempted for lack of KV blocks", load.preemptions),
            ("prefix_cache_queries_total", "Tokens sought in the prefix cache", queried),
            ("prefix_cache_hits_total", "Tokens found in the prefix cache", load.cache_hit_tokens),
            ("host_cache_hits_total", "Tokens of those hits that the host held", host_hits),
            ("spec_decode_num_draft_tokens_total", "Drafts verified", load.draft_tokens),
            ("spec_decode_num_accepted_tokens_total", "Drafts accepted", load.accepted_tokens),
        ]
        for name, about, value in readings:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(self.prefix + name, about, labels=["model_name"])
            family.add_metric([self.model_name], value)
            yield family
        name, labels = self.prefix + "host_cache_moved_bytes", ["model_name", "direction"]
        moved = CounterMetricFamily(name, "KV copied", labels=labels)
        for to, size in (("to_host", load.saved_bytes), ("to_device", load.restored_bytes)):
            moved.add_metric([self.model_name, to], size)
        yield moved

    def _counter(self, name: str, about: str) -> Counter:
        family = Counter(self.prefix + name, about, ["model_name"], registry=self.registry)
        return family.labels(self.model_name)

    def _counters(self, name: str, about: str, label: str, values: list[str]) -> dict[str, Counter]:
        """Every series starts at zero, so that a rate sees its first increment."""
        family = Counter(self.prefix + name, about, ["model_name", label], registry=self.registry)
        return {value: family.labels(self.model_name, value) for value in values}

    def _histogram(self, name: str, about: str, buckets: Sequence[float] = _LATENCY_S) -> Histogram:
        family = Histogram(
            self.prefix + name, about, ["model_name"], registry=self.registry, buckets=buckets
        )
        return family.labels(self.model_name)
