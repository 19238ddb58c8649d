"""Measures a workload: one warm-up, then the median of rounds that each have new prompts."""

import itertools
import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from headrace.bench.report import BenchResult, Latency
from headrace.bench.senders import BenchError, Senders, Trace
from headrace.bench.workloads import BenchSampling, Workload, draw_round

Round = Sequence[Trace]


def measure(
    senders: Senders,
    workload: Workload,
    *,
    sampling: BenchSampling,
    vocab_size: int,
    prompts: Sequence[list[int]],
    repeats: int,
    processes: int,
    on_round: Callable[[str], None],
    warm_up: bool,
) -> BenchResult:
    # Never seeded: a second run against the same server would be answered from its prefix cache.
    rng = random.Random()

    lengths_vary = bool(prompts or sampling.json_schema or workload.output_spread)

    def run(label: str, shape: Workload, seed: int = 0) -> Round:
        on_round(label)
        traces = senders.run(draw_round(shape, sampling, vocab_size, rng, prompts, seed), processes)
        _check(shape, traces, lengths_vary)
        return traces

    if warm_up:
        run("warm-up", workload)
    rounds = [run(f"round {n + 1} of {repeats}", workload, n) for n in range(repeats)]
    prefills = []
    if workload.is_one_batch and workload.output_tokens > 1 and not sampling.json_schema:
        first_only = replace(workload, output_tokens=1)
        prefills = [run(f"prefill {n + 1} of {repeats}", first_only) for n in range(repeats)]
    return summarize(workload, rounds, prefills, processes)


def _check(workload: Workload, traces: Round, lengths_vary: bool) -> None:
    answered = _answered(traces)
    if not answered:
        first = traces[0]
        raise BenchError(
            f"every request of {workload.name} failed: {first.status}: {first.details}"
        )
    for trace in answered:
        if trace.output_tokens != workload.output_tokens and not lengths_vary:
            raise BenchError(
                f"{workload.name} asked for {workload.output_tokens} tokens "
                f"and got {trace.output_tokens}"
            )


def summarize(
    workload: Workload, rounds: Sequence[Round], prefills: Sequence[Round], processes: int
) -> BenchResult:
    """`prefills` are rounds of the same shape that stop after the first token."""
    seconds = [_wall_s(traces) for traces in rounds]
    median_s = statistics.median(seconds)
    rates = [
        sum(trace.output_tokens for trace in _answered(traces)) / wall_s
        for traces, wall_s in zip(rounds, seconds, strict=True)
    ]
    prefill_ms = step_ms = None
    if prefills:
        prefill_ms = statistics.median(map(_wall_s, prefills)) * 1e3
        step_ms = (median_s * 1e3 - prefill_ms) / (workload.output_tokens - 1)
    answered = [trace for traces in rounds for trace in _answered(traces)]
    gaps = [b - a for trace in answered for a, b in itertools.pairwise(trace.responses_at)]
    per_token = [
        (trace.responses_at[-1] - trace.responses_at[0]) / (trace.output_tokens - 1)
        for trace in answered
        if trace.output_tokens > 1
    ]
    responses = sum(len(trace.responses_at) for trace in answered)
    prompt_tokens = sum(trace.prompt_tokens for trace in answered)
    statuses = Counter(trace.status for traces in (*rounds, *prefills) for trace in traces)
    del statuses["OK"]
    return BenchResult(
        workload=workload,
        processes=processes,
        tokens_per_s=statistics.median(rates),
        round_s=seconds,
        spread=(max(seconds) - min(seconds)) / median_s,
        first_token_ms=_latency([trace.responses_at[0] - trace.sent_at for trace in answered]),
        between_tokens_ms=_latency(gaps) if gaps else None,
        prefill_ms=prefill_ms,
        step_ms=step_ms,
        tokens_per_response=sum(trace.output_tokens for trace in answered) / responses,
        cached_share=sum(trace.cached_tokens for trace in answered) / max(1, prompt_tokens),
        failures=dict(statuses),
        per_token_ms=_latency(per_token) if per_token else None,
        whole_ms=_latency([trace.responses_at[-1] - trace.sent_at for trace in answered]),
    )


def _answered(traces: Round) -> Round:
    return [trace for trace in traces if trace.status == "OK"]


def _wall_s(traces: Round) -> float:
    return max(trace.ended_at for trace in traces) - min(trace.sent_at for trace in traces)


def _latency(seconds: list[float]) -> Latency:
    longest = max(seconds) * 1e3
    if len(seconds) == 1:
        return Latency(longest, longest, longest)
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return Latency(p50=percentiles[49] * 1e3, p99=percentiles[98] * 1e3, longest=longest)
