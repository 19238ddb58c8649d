"""From settings and a checkpoint to a warm runner."""

import logging
import time
from dataclasses import asdict
from pathlib import Path

from headrace.wire.errors import StartupError
from headrace.wire.plan import Capacity
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.parallel.group import join_group
from headrace.worker.base.device import Device
from headrace.worker.base.limits import Limits
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.sharding import shard
from headrace.worker.start import speculation
from headrace.worker.start.building import load_decoder
from headrace.worker.start.choices import (
    choose_dtype,
    decide_limits,
    open_device,
    served_spec,
    uses_graphs,
)
from headrace.worker.start.warmup import run_worst_case
from headrace.worker.step.forward import Forward
from headrace.worker.step.host_pool import HostPool, check_offload
from headrace.worker.step.runner import Runner
from headrace.worker.step.sampler import Sampler
from headrace.worker.step.tables import Tables

log = logging.getLogger(__name__)
_GIB = 1 << 30


def start(
    folder: Path, settings: EngineSettings, rank: int = 0, rendezvous: str = ""
) -> tuple[Runner, Capacity]:
    """With tensor parallelism, the ranks find each other through the file `rendezvous`."""
    if settings.kv_offload_gib:
        check_offload(settings)
    spec = served_spec(folder, settings)
    models = [(folder, spec), *speculation.draft_model(settings, spec)]
    shards = shard([each for _, each in models], rank, settings.tensor_parallel)
    checkpoints = [Checkpoint(each) for each, _ in models]
    device = open_device(settings, rank)
    dtype = choose_dtype(settings, spec, device)
    offered = decide_limits(settings, spec, device)
    limits = speculation.with_room_for_drafts(offered) if settings.speculate else offered
    if settings.tensor_parallel > 1:
        join_group(rendezvous, rank, settings, device)
    tables = Tables(device, limits)
    forwards = [
        Forward(load_decoder(*model, settings, limits, device, dtype), device, limits, tables)
        for model in zip(checkpoints, shards, strict=True)
    ]
    runner, kv_blocks = _warm_up(forwards, settings, offered)
    pools = runner.forward.pools
    return runner, Capacity(
        **asdict(offered),
        vocab_size=spec.vocab_size,
        kv_blocks=kv_blocks,
        architecture=spec.architecture,
        dtype=str(dtype).removeprefix("torch."),
        device=device.name,
        gpu_uuid=device.uuid,
        quantization=str(spec.packing or ""),
        kv_cache_dtype=str(pools.by_layer[0].dtype).removeprefix("torch."),
        draft_costs=speculation.estimate_costs(*forwards) if settings.speculate else None,
        host_blocks=runner.host_pool.size if runner.host_pool else 0,
        block_bytes=pools.block_bytes * settings.tensor_parallel,
    )


def _warm_up(
    forwards: list[Forward], settings: EngineSettings, offered: Limits
) -> tuple[Runner, int]:
    """The served model is first, then any draft model. The pools get what memory is left."""
    log.info("warming up")
    began, served, device = time.perf_counter(), forwards[0], forwards[0].device
    # On the CPU, memory is not what limits the pool, and the longest row would take minutes.
    longest = served.limits.max_model_len - 1
    if device.torch.type == "cpu":
        longest = min(longest, offered.block_size)
    runners = [Runner(each, Sampler(each, settings.max_logprobs)) for each in forwards]
    for runner in runners:
        run_worst_case(runner, settings.max_logprobs, longest)
    for rows in reversed(served.graphs.row_sizes):  # these read no KV, and take much memory
        runners[0].sampler.capture(rows)
    block_bytes = sum(each.pools.block_bytes for each in forwards)
    kv_blocks = _count_blocks(settings, offered, device, block_bytes)
    for each in forwards:
        each.pools.allocate(kv_blocks)
    host_pool = HostPool(device, served.pools, settings) if settings.kv_offload_gib else None
    served.capture_all()  # which also runs every kernel once
    if verifier := speculation.verifier(*runners) if settings.speculate else None:
        verifier.capture_all()
    if not uses_graphs(settings):
        served.graphs.clear()
    device.synchronize()
    log.info(
        "warm after %.1f s; the KV pool holds %d tokens in %.2f GiB",
        time.perf_counter() - began,
        kv_blocks * offered.block_size,
        kv_blocks * block_bytes / _GIB,
    )
    return Runner(served, runners[0].sampler, verifier, host_pool), kv_blocks


def _count_blocks(
    settings: EngineSettings, limits: Limits, device: Device, block_bytes: int
) -> int:
    if settings.kv_blocks is None:
        blocks = device.default_pool_bytes(limits.blocks_per_row * block_bytes) // block_bytes
        if blocks < 1:
            raise StartupError(
                "no memory is left for the KV pool: raise --gpu-memory-fraction, "
                "or lower --max-batch-tokens or --max-running"
            )
        if device.torch.type == "cpu":
            return min(blocks, limits.max_running * limits.blocks_per_row)
        return blocks
    if settings.kv_blocks > (most := device.spare_bytes() // block_bytes - 1):
        raise StartupError(f"--kv-blocks {settings.kv_blocks}: only {max(most, 0)} fit in memory")
    return settings.kv_blocks
