"""Runs the worst case, sizes the pools and captures the graphs, so nothing grows afterwards."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from headrace.wire.adapters import NO_ADAPTER
from headrace.wire.arithmetic import ceil_div
from headrace.wire.errors import StartupError
from headrace.wire.plan import RESERVED_BLOCK, CacheSpec, Join, Plan, Sampling
from headrace.wire.settings import EngineSettings
from headrace.worker.base.batch import Limits
from headrace.worker.base.device import Device
from headrace.worker.speculation.draft_model import ModelDrafter
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.forced import ForcedDrafts
from headrace.worker.speculation.ngram import NgramDrafter
from headrace.worker.speculation.verifier import Verifier
from headrace.worker.start import choices
from headrace.worker.start.sizing import Split, StateSplit
from headrace.worker.start.speculation import estimate_costs, keep_room_for_drafts
from headrace.worker.step.forward import Forward
from headrace.worker.step.host_pool import HostPool
from headrace.worker.step.readout import PROMPT_TOKENS_AT_ONCE
from headrace.worker.step.runner import Runner
from headrace.worker.step.sampler import Sampler

log = logging.getLogger(__name__)


class Warm(NamedTuple):
    runner: Runner
    caches: tuple[CacheSpec, ...]
    states: CacheSpec | None
    max_running: int  # less than was offered if their states do not fit
    drafter: Drafter


def warm_up(
    forwards: list[Forward],
    settings: EngineSettings,
    offered: Limits,
    pool_zeros: Callable[..., Tensor] | None = None,
) -> Warm:
    """The served model is first, then any draft model. The pools get what memory is left."""
    log.info("warming up")
    began, served, device = time.perf_counter(), forwards[0], forwards[0].device
    # On the CPU, memory is not what limits the pool, and the longest row would take minutes.
    longest = served.limits.max_model_len - 1
    if device.torch.type == "cpu":
        longest = min(longest, offered.block_size)
    new_runner = partial(Runner, deterministic=settings.deterministic)
    runners = [new_runner(each, Sampler(each, settings.max_logprobs)) for each in forwards]
    for runner in runners:
        run_worst_case(runner, settings.max_logprobs, longest)
    if settings.speculate:
        keep_room_for_drafts(served)
    for rows in reversed(served.graphs.row_sizes):  # now, so that the pools leave room for them
        runners[0].sampler.capture(rows)
    block_bytes = [*served.pools.block_bytes]
    block_bytes[0] += sum(draft.pools.block_bytes[0] for draft in forwards[1:])
    state_bytes, token_bytes = served.pools.state_bytes, sum(block_bytes) // offered.block_size
    states = StateSplit(state_bytes, token_bytes, offered, settings.prefix_cache)
    split = Split(served.windows, block_bytes, offered)
    blocks, slots = _count_blocks(settings, device, split, states)
    for each in forwards:
        each.pools.allocate(blocks[: len(each.windows)], slots, pool_zeros)
    split = Split(served.windows, served.pools.block_bytes, offered)
    on_host = _count_host_blocks(settings, split, states)
    host_pool = HostPool(device, served.pools, on_host) if settings.kv_offload_gib else None
    served.capture_all()  # which also runs every kernel once
    sampler = runners[0].sampler
    forced = ForcedDrafts(served.tables, sampler.masks, estimate_costs(served, Drafter()))
    verifier = Verifier(served, sampler, _choose_drafter(settings, runners), forced)
    verifier.capture_all()
    if not choices.uses_graphs(settings):
        served.graphs.clear()
    device.synchronize()
    log.info(
        "warm after %.1f s; %s", time.perf_counter() - began, _describe(served, blocks, block_bytes)
    )
    of_all_ranks = [size * settings.tensor_parallel for size in served.pools.block_bytes]
    caches = tuple(map(CacheSpec, served.windows, blocks, on_host, of_all_ranks))
    runner = new_runner(served, sampler, verifier, host_pool)
    if not slots:
        return Warm(runner, caches, None, offered.max_running, verifier.drafter)
    of_states = CacheSpec(None, slots, on_host[-1], state_bytes * settings.tensor_parallel)
    return Warm(runner, caches, of_states, _fit_rows(states, slots), verifier.drafter)


def _choose_drafter(settings: EngineSettings, runners: list[Runner]) -> Drafter:
    if isinstance(head := runners[0].forward.head, Drafter):
        return head
    if len(runners) > 1:
        return ModelDrafter(runners[1].forward, runners[1].sampler)
    return NgramDrafter(runners[0].forward.tables) if settings.speculate else Drafter()


def run_worst_case(runner: Runner, max_logprobs: int, longest: int) -> None:
    """The fullest batch with every option on, one row `longest` tokens long; then small ones."""
    limits = runner.forward.limits
    costly = Sampling(
        temperature=1,
        top_k=1,
        top_p=0.5,
        min_p=0.5,
        repetition_penalty=2,
        min_tokens=1,
        stop_ids=(0,),
        logprobs=min(max_logprobs, runner.forward.decoder.spec.vocab_size),
    )
    counts, spare_tokens = [], limits.max_batch_tokens - limits.max_running
    for _ in range(limits.max_running):
        extra = min(spare_tokens, longest - 1)
        counts.append(1 + extra)
        spare_tokens -= extra
    _run(runner, costly, counts, first_length=longest)
    if runner.forward.routing:
        _run(runner, costly, counts, first_length=longest, adapter_slot=0)
    scored = min(PROMPT_TOKENS_AT_ONCE + 1, counts[0])
    _run(runner, Sampling(prompt_logprobs=True), [scored], scored)
    # PyTorch picks other kernels for one row, and FlashInfer compiles another for a history.
    _run(runner, costly, [1], min(2, longest))
    # On the Hopper path, FlashInfer gets only a history that is short beside its chunk.
    _run(runner, costly, [min(2, longest, limits.max_batch_tokens)], min(3, longest))


def _run(
    runner: Runner,
    sampling: Sampling,
    counts: list[int],
    first_length: int,
    adapter_slot: int = NO_ADAPTER,
) -> None:
    """Prompts of token 0, all of whose blocks and states are the reserved ones."""
    lengths, block_size = [first_length, *counts[1:]], runner.forward.limits.block_size
    caches = len(runner.forward.tables.windows)
    joins = [
        Join(row, bytes(4 * n), n, sampling, [[RESERVED_BLOCK] * ceil_div(n, block_size)] * caches)
        for row, n in enumerate(lengths)
    ]
    for join in joins:
        join.adapter_slot = adapter_slot
    starts = [length - count for length, count in zip(lengths, counts, strict=True)]
    rows = list(range(len(counts)))
    runner.run(Plan(joins, [], rows, starts, counts, [True] * len(rows)))()


def _count_blocks(
    settings: EngineSettings, device: Device, split: Split, states: StateSplit
) -> tuple[list[int], int]:
    """Each cache's blocks, and the slots of states."""
    block_bytes, state_bytes, limits = sum(split.block_bytes), states.state_bytes, split.limits
    if settings.kv_blocks is None:
        # A row can use its own state, and snapshots of a shared prefix, its prompt and its answer.
        row_bytes = limits.blocks_per_row * block_bytes + 4 * state_bytes
        memory = device.default_pool_bytes(row_bytes, limits.max_running)
        slots = states.default_slots(memory) if state_bytes else 0
        memory -= slots * state_bytes
        if memory < block_bytes:
            raise StartupError(
                "no memory is left for the KV pool: raise --gpu-memory-fraction, "
                "or lower --max-batch-tokens or --max-running"
            )
        return split.blocks(split.default_first(memory), memory), slots
    memory = device.spare_bytes() - block_bytes  # without the reserved blocks
    tokens, left = settings.kv_blocks * limits.block_size, memory - settings.kv_blocks * block_bytes
    slots = states.slots_beside(tokens, left) if state_bytes else 0
    memory -= slots * state_bytes
    if settings.kv_blocks > (most := split.largest_first(memory)):
        raise StartupError(f"--kv-blocks {settings.kv_blocks}: only {max(most, 0)} fit in memory")
    return split.blocks(settings.kv_blocks, memory), slots


def _count_host_blocks(settings: EngineSettings, split: Split, states: StateSplit) -> list[int]:
    """For each cache, and then for any states."""
    gib, has_states = settings.kv_offload_gib, bool(states.state_bytes)
    memory = int(gib * 2**30) // settings.tensor_parallel
    slots = max(1, states.snapshots_in(memory)) if gib and has_states else 0
    memory -= slots * states.state_bytes
    if gib and memory < sum(split.block_bytes):
        beside = " beside a recurrent state" * has_states
        raise StartupError(f"--kv-offload-gib {gib:g} holds no KV block{beside}")
    return split.blocks(split.default_first(memory), memory) + [slots] * has_states


def _fit_rows(states: StateSplit, slots: int) -> int:
    rows, wanted, size = states.rows(slots), states.limits.max_running, states.state_bytes
    log.info("the state pool holds %d recurrent states in %.2f GiB", slots, slots * size / 2**30)
    if rows < wanted:
        log.warning(
            "--max-running is %d instead of %d, since each request's recurrent state takes "
            "%.0f MiB; a higher --gpu-memory-fraction or lower --kv-blocks makes room for more",
            *(rows, wanted, size / 2**20),
        )
    return rows


def _describe(served: Forward, blocks: list[int], block_bytes: list[int]) -> str:
    parts = []
    for cache, window in enumerate(served.windows):
        tokens, size = blocks[cache] * served.limits.block_size, blocks[cache] * block_bytes[cache]
        layers = served.pools.cache_of_layer.count(cache)
        whose = f"that of {layers} layers with a window of {window}" if cache else "the KV pool"
        parts.append(f"{whose} holds {tokens} tokens in {size / 2**30:.2f} GiB")
    return "; ".join(parts)
