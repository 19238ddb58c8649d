"""The Prometheus metrics. A name is vLLM's wherever the meaning is the same."""

from collections.abc import Sequence

from grpc import StatusCode
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from headrace.wire.messages import Load, Report
from headrace.wire.plan import Capacity

_LATENCY_S = (
    *(0.001, 0.002, 0.003, 0.004, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1),
    *(0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 30, 60, 120, 300, 600),
)
_OVERHEAD_S = (25e-6, 50e-6, 100e-6, 200e-6, 300e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.1)
_REQUESTS = tuple(2**power for power in range(12))
_TOKENS = tuple(2**power for power in range(18))
_FAILURES = (
    StatusCode.CANCELLED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.INTERNAL,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.UNAVAILABLE,
    StatusCode.UNIMPLEMENTED,
)


class Metrics:
    def __init__(self, prefix: str, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.prefix = prefix
        self.model_name = model_name
        gauge, counter, histogram = self._gauge, self._counter, self._histogram

        self.ready = gauge("ready", "1 while serving, 0 while loading or draining")
        self._running = gauge("num_requests_running", "Requests in the batch")
        self._waiting = gauge("num_requests_waiting", "Requests in the queue")
        self._kv_usage = gauge("kv_cache_usage_perc", "Share of KV blocks held by live requests")
        self._kv_capacity = gauge("kv_cache_capacity_tokens", "Tokens that the KV pool holds")
        self._max_running = gauge("max_requests_running", "Most requests in a batch")
        self._max_waiting = gauge("max_requests_waiting", "Most requests in the queue")

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens read, cached ones included")
        self.generation_tokens = counter("generation_tokens", "Tokens generated")
        self.non_finite = counter("non_finite_requests", "Requests whose logits were not finite")
        self._preemptions = counter("num_preemptions", "Requests preempted for lack of KV blocks")
        self._cache_queries = counter("prefix_cache_queries", "Tokens sought in the prefix cache")
        self._cache_hits = counter("prefix_cache_hits", "Tokens found in the prefix cache")
        self._host_usage = gauge("host_cache_usage_perc", "Share of the host's KV blocks in use")
        self._host_hits = counter("host_cache_hits", "Tokens of those hits that the host held")
        self._moved_bytes = self._counters(
            "host_cache_moved_bytes", "KV copied", "direction", ["to_host", "to_device"]
        )
        self._drafts = counter("spec_decode_num_draft_tokens", "Drafts verified")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafts accepted")
        self.successes = self._counters(
            "request_success", "Answers completed", "finished_reason", ["stop", "length"]
        )
        self.failures = self._counters(
            "request_failure", "Generate calls that failed", "status", [s.name for s in _FAILURES]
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
        self._capacity: Capacity | None = None
        ProcessCollector(registry=self.registry)

    def watch_process(self, name: str, pid: int) -> None:
        """Adds the standard CPU and memory metrics of a child, as NAME_process_*."""
        ProcessCollector(namespace=name, pid=lambda: pid, registry=self.registry)

    def record_limits(self, capacity: Capacity, max_waiting: int) -> None:
        self._capacity = capacity
        self._kv_capacity.set(capacity.kv_blocks * capacity.block_size)
        self._max_running.set(capacity.max_running)
        self._max_waiting.set(max_waiting)

    def record_report(self, report: Report) -> None:
        load, before, capacity = report.load, self._load, self._capacity
        if capacity and load != before:
            self._load = load
            self._running.set(load.running)
            self._waiting.set(load.waiting)
            self._kv_usage.set(load.held_blocks / capacity.kv_blocks)
            self._preemptions.inc(load.preemptions - before.preemptions)
            self._cache_queries.inc(load.cache_queried_tokens - before.cache_queried_tokens)
            self._cache_hits.inc(load.cache_hit_tokens - before.cache_hit_tokens)
            if capacity.host_blocks:
                self._record_transfers(load, before, capacity)
            if capacity.draft_costs:
                self._drafts.inc(load.draft_tokens - before.draft_tokens)
                self._accepted.inc(load.accepted_tokens - before.accepted_tokens)
        if step := report.step:
            self._step_time.observe(step.step_s)
            self._scheduler_time.observe(step.scheduler_s)
            self._step_requests.observe(step.requests)
            self._step_tokens.observe(step.tokens)
            self._bytes_read.inc(step.bytes_read)

    def _record_transfers(self, load: Load, before: Load, capacity: Capacity) -> None:
        saved = load.saved_blocks - before.saved_blocks
        restored = load.restored_blocks - before.restored_blocks
        self._host_usage.set(load.host_held_blocks / capacity.host_blocks)
        self._host_hits.inc(load.host_hit_tokens - before.host_hit_tokens)
        self._moved_bytes["to_host"].inc(saved * capacity.block_bytes)
        self._moved_bytes["to_device"].inc(restored * capacity.block_bytes)

    def _gauge(self, name: str, about: str) -> Gauge:
        family = Gauge(self.prefix + name, about, ["model_name"], registry=self.registry)
        return family.labels(self.model_name)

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
