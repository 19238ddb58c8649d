"""Measures what a step costs, for its time limit, by timing a handful of real ones."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import distributed

from headrace.wire.arithmetic import ceil_div
from headrace.wire.plan import AttentionCosts, Capacity, Join, Plan, Sampling, StepCosts
from headrace.worker.model.specs import AttentionSpec
from headrace.worker.step.forward import Forward
from headrace.worker.step.runner import Runner

log = logging.getLogger(__name__)

Number = TypeVar("Number", int, float)

_LEAST_CHUNK = {"cuda": 64, "cpu": 16}
# In least chunks. Beyond the first four, the ladder ends with the first slow step.
_LADDER = (0.25, 1, 4, 8, 16, 32)
_SLOW_S = 0.02
_HISTORY = {"cuda": 32768, "cpu": 4096}
# A long prompt holds a card at its power limit, which lowers its clock only after a while.
_SUSTAINED_S = {"cuda": 0.3, "cpu": 0.0}
# The other probes are short, and run at a higher clock than such a prompt's steps. Few chunks share
# out as evenly as a probe's, too. So steps count as this much longer, and keep within their limit.
_MARGIN = {"cuda": 1.1, "cpu": 1.0}
# No card is faster, so these stand in where a probe's difference is lost in noise.
_LEAST_S_PER_BYTE = 1e-13
_LEAST_S_PER_FLOP = 2e-16


class Probe(NamedTuple):
    """A step of equal runs."""

    rows: int
    start: int
    tokens: int  # of each run
    sustained_s: float = 0.0  # it is repeated for so long


def measure_costs(forward_only: Runner, capacity: Capacity) -> StepCosts:
    """All ranks call it together, before any request. The runner has no drafts and no host pool."""
    began, forward = time.perf_counter(), forward_only.forward
    # The ranks' cards may differ in room, and their steps must not.
    blocks, rows = (
        min(_of_all_ranks(forward, each)) for each in (capacity.kv_blocks, capacity.max_running)
    )
    forward.pools.fill_with_noise()
    costs = fit_costs(
        forward,
        replace(capacity, max_running=min(rows, blocks)),
        blocks,
        lambda probe: _MARGIN[forward.device.torch.type] * _time(forward_only, capacity, probe),
    )
    for pool in chain(*forward.pools.by_cache):
        pool.view(torch.uint8).zero_()
    forward.pools.states.zero_()
    forward.device.synchronize()
    log.info("timed steps in %.2f s: %s", time.perf_counter() - began, _describe(costs))
    return costs


def fit_costs(
    forward: Forward, capacity: Capacity, blocks: int, seconds: Callable[[Probe], float]
) -> StepCosts:
    """Each cost of attention is the difference between two probes that are otherwise equal."""
    kind = forward.device.torch.type
    least = _LEAST_CHUNK[kind]

    def longest(rows: int) -> int:
        return min(capacity.max_model_len - 1, blocks // rows * capacity.block_size)

    ladder: dict[Probe, float] = {}
    for rung, chunks in enumerate(_LADDER):
        tokens = min(int(chunks * least), capacity.max_batch_tokens)
        rows = min(ceil_div(tokens, longest(1)), capacity.max_running)
        if (probe := Probe(rows, 0, min(tokens // rows, longest(rows)))) not in ladder:
            ladder[probe] = seconds(probe)
        if rung >= 3 and ladder[probe] > _SLOW_S:
            break

    kv_bytes, flops = forward.pools.token_bytes, _flops_per_pair(forward)

    def with_rates(byte: float = 0, flop: float = 0, chunk_byte: float = 0) -> StepCosts:
        parts = (
            AttentionCosts(w, byte * kv_bytes[w], flop * flops[w], chunk_byte * kv_bytes[w])
            for w in flops
        )
        return StepCosts((), (), 0.0, tuple(parts), least)

    def rate(unit: StepCosts, near: Probe, far: Probe, near_s: float, for_s: float = 0) -> float:
        if (work := _attention(unit, far) - _attention(unit, near)) <= 0:
            return 0.0
        far_s = seconds(far)
        if for_s and far_s > max(1.5 * near_s, _SLOW_S / 4):  # else attention matters little
            far_s = seconds(far._replace(sustained_s=for_s))
        return (far_s - near_s) / work

    def behind_a_history(unit: StepCosts, rung: int, for_s: float = 0) -> float:
        near = [*ladder][: rung + 1][-1]
        far = near._replace(start=min(longest(near.rows), _HISTORY[kind]) - near.tokens)
        return rate(unit, near, far, ladder[near], for_s)

    rows = min(capacity.max_running, least)
    near, far = Probe(rows, 0, 1), Probe(rows, min(longest(rows), 32 * least) - 1, 1)
    rows_s = seconds(near)
    per_byte = max(rate(with_rates(byte=1), near, far, rows_s), _LEAST_S_PER_BYTE)
    # The least chunk shows how well attention spreads a few tokens over the card.
    per_chunk_byte = max(behind_a_history(with_rates(chunk_byte=1), rung=1), _LEAST_S_PER_BYTE)
    per_flop = behind_a_history(with_rates(flop=1), rung=3, for_s=_SUSTAINED_S[kind])
    costs = with_rates(per_byte, max(per_flop, _LEAST_S_PER_FLOP), per_chunk_byte)

    sizes = _step_sizes(forward, capacity.max_batch_tokens, least)
    measured = {
        probe.rows * probe.tokens: max(total_s - _attention(costs, probe), total_s / 2)
        for probe, total_s in ladder.items()
    }
    costs = replace(costs, sizes=tuple(sizes), seconds=_interpolate(measured, sizes))
    state_s = forward.pools.state_traffic_bytes * per_byte
    return replace(costs, per_row=max((rows_s - costs.of_tokens(rows)) / rows, state_s))


def _attention(costs: StepCosts, probe: Probe) -> float:
    if probe.tokens == 1:
        return costs.of_decoding([probe.start] * probe.rows)
    return probe.rows * costs.of_chunk(probe.start, probe.tokens)


def _flops_per_pair(forward: Forward) -> Counter[int | None]:
    """By window."""
    flops: Counter[int | None] = Counter()
    for layer in forward.decoder.spec.layers:
        if isinstance(mixer := layer.mixer, AttentionSpec):
            flops[mixer.window] += 4 * mixer.heads * mixer.head_dim
    return flops


def _step_sizes(forward: Forward, most: int, least: int) -> list[int]:
    """Those that have a graph, and then multiples of a GEMM tile's height.

    A step a little too large for a graph takes nearly as long as one that is half as large again.
    """
    graphed, tile = [each for each in forward.graphs.prefill_sizes if each < most], 2 * least
    first = ceil_div(max(graphed, default=1) * 3, 2 * tile) * tile
    return [*graphed, *range(first, most, tile), most]


def _interpolate(measured: dict[int, float], sizes: list[int]) -> tuple[float, ...]:
    """Noise only adds time. So no step counts as slower than a larger, or far out of proportion."""
    tokens = sorted(measured)
    times = np.minimum.accumulate([measured[each] for each in reversed(tokens)])[::-1].tolist()
    for at in range(1, len(tokens)):
        times[at] = min(times[at], 1.5 * times[at - 1] * tokens[at] / tokens[at - 1])
    slope = mean = times[-1] / tokens[-1]
    if len(tokens) > 1:
        slope = min(max((times[-1] - times[-2]) / (tokens[-1] - tokens[-2]), mean / 4), mean)
    beyond = np.maximum(np.array(sizes) - tokens[-1], 0) * slope
    return tuple((np.interp(sizes, tokens, times) + beyond).tolist())


def _time(runner: Runner, capacity: Capacity, probe: Probe) -> float:
    """The best of a few, or the usual one late in a sustained probe.

    Two are in flight, as in serving, which hides the second's launch.
    """
    rows, forward = list(range(probe.rows)), runner.forward
    forward.apply(Plan([_join(capacity, row, probe.start + probe.tokens) for row in rows]))
    starts, counts = [probe.start] * probe.rows, [probe.tokens] * probe.rows
    plan = Plan([], [], rows, starts, counts, [True] * probe.rows)

    def step_s() -> float:
        pair = [runner.run(plan), runner.run(plan)]
        return max(_of_all_ranks(forward, min(result().step_s for result in pair)))

    times = [step_s()]
    if not probe.sustained_s:
        return times[0] if times[0] > _SLOW_S / 2 else min(times[0], step_s())
    while 2 * sum(times) < probe.sustained_s:
        times.append(step_s())
    return statistics.median(times[len(times) // 2 :])


def _join(capacity: Capacity, row: int, length: int) -> Join:
    """Random tokens spread over the experts, and blocks of its own are really read from memory."""
    tokens = np.random.default_rng(row).integers(capacity.vocab_size, size=length, dtype=np.int32)
    count = ceil_div(length, capacity.block_size)
    numbers = range(row * count, (row + 1) * count)
    tables = [[1 + each % cache.blocks for each in numbers] for cache in capacity.caches]
    return Join(
        row, tokens.tobytes(), length, Sampling(), tables, (1 + row) * bool(capacity.states)
    )


def _of_all_ranks(forward: Forward, value: Number) -> list[Number]:
    values = [value] * forward.decoder.spec.ranks
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def _describe(costs: StepCosts) -> str:
    shown = sorted({min(costs.least_chunk * n, costs.sizes[-1]) for n in (1, 4, 16, 32)})
    steps = ", ".join(f"{n} tokens {costs.of_tokens(n) * 1e3:.1f} ms" for n in shown)
    per_key = sum(each.per_key for each in costs.attention)
    per_pair = sum(each.per_pair for each in costs.attention)
    per_chunk_key = sum(each.per_chunk_key for each in costs.attention)
    return (
        f"{steps}; a decoding row {costs.per_row * 1e6:.1f} us, "
        f"a token of KV {per_key * 1e9:.1f} ns, an attended pair {per_pair * 1e9:.2f} ns, "
        f"a token before the least chunk {per_chunk_key * 1e9:.1f} ns"
    )
