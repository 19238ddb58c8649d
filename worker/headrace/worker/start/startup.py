"""From settings and a checkpoint to a warm runner."""

import logging
import math
import time
from pathlib import Path

import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.plan import Capacity
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.parallel.group import join_group
from headrace.worker.base.packed import FP8
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import ModelConfig
from headrace.worker.loading.sharding import shard
from headrace.worker.model.seam import Device, Limits
from headrace.worker.speculation.verifier import Verifier
from headrace.worker.start import speculation
from headrace.worker.start.building import load_decoder
from headrace.worker.start.choices import (
    choose_dtype,
    decide_limits,
    open_device,
    served_config,
    uses_graphs,
)
from headrace.worker.start.warmup import run_worst_case
from headrace.worker.step.host_pool import HostPool, check_offload
from headrace.worker.step.runner import Runner
from headrace.worker.step.tables import Tables

log = logging.getLogger(__name__)
_GIB = 1 << 30
_POOL_SLACK = 128  # FlashInfer reads past a head whose size it lacks


def start(
    folder: Path, settings: EngineSettings, rank: int = 0, rendezvous: str = ""
) -> tuple[Runner, Capacity]:
    """With tensor parallelism, the ranks find each other through the file `rendezvous`."""
    if settings.kv_offload_gib:
        check_offload(settings)
    config = served_config(folder, settings)
    models = [(folder, config), *speculation.draft_model(settings, config)]
    configs = shard([each for _, each in models], rank, settings.tensor_parallel)
    checkpoints = [Checkpoint(each) for each, _ in models]
    device = open_device(settings, rank)
    dtype = choose_dtype(settings, config, device)
    offered = decide_limits(settings, config, device)
    limits = speculation.with_room_for_drafts(offered) if settings.speculate else offered
    if settings.tensor_parallel > 1:
        join_group(rendezvous, rank, settings, device)

    tables, loaded = Tables(device, limits), []
    for checkpoint, each in zip(checkpoints, configs, strict=True):
        decoder = load_decoder(checkpoint, each, settings, limits, device, dtype)
        loaded.append((decoder, device, limits, new_pool(each, limits, 0, device, dtype), tables))
    served, drafts = loaded[0], [Runner(*each) for each in loaded[1:]]
    runner = (
        Verifier(*served, speculation.drafter(device, limits, *drafts))
        if settings.speculate
        else Runner(*served)
    )
    runners = [runner, *drafts]
    costs = speculation.estimate_costs(*runners) if settings.speculate else None

    log.info("warming up")
    began = time.perf_counter()
    # On the CPU, memory is not what limits the pool, and the longest row would take minutes.
    longest = limits.max_model_len - 1
    if device.torch.type == "cpu":
        longest = min(longest, limits.block_size)
    for each_runner in runners:
        run_worst_case(each_runner, settings.max_logprobs, longest)
    block_bytes = [each.kv_pool.nbytes for each in runners]
    kv_blocks = _count_blocks(settings, offered, device, sum(block_bytes))
    for each_runner, each in zip(runners, configs, strict=True):
        each_runner.kv_pool = new_pool(each, limits, kv_blocks, device, dtype)
    if settings.kv_offload_gib:
        runner.host_pool = HostPool(device, runner.kv_pool, settings)
    runner.capture_graphs()  # which also runs every kernel once
    if not uses_graphs(settings):
        runner.drop_graphs()
    device.synchronize()
    log.info(
        "warm after %.1f s; the KV pool holds %d tokens in %.2f GiB",
        time.perf_counter() - began,
        kv_blocks * limits.block_size,
        kv_blocks * sum(block_bytes) / _GIB,
    )
    return runner, Capacity(
        vocab_size=config.vocab_size,
        max_model_len=offered.max_model_len,
        max_running=offered.max_running,
        max_batch_tokens=offered.max_batch_tokens,
        block_size=limits.block_size,
        kv_blocks=kv_blocks,
        architecture=config.architecture,
        dtype=str(dtype).removeprefix("torch."),
        device=device.name,
        gpu_uuid=device.uuid,
        quantization=str(config.packing or ""),
        kv_cache_dtype=str(runner.kv_pool.dtype).removeprefix("torch."),
        draft_costs=costs,
        host_blocks=runner.host_pool.size if runner.host_pool else 0,
        block_bytes=block_bytes[0] * settings.tensor_parallel,
    )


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


def new_pool(
    config: ModelConfig, limits: Limits, blocks: int, device: Device, dtype: torch.dtype
) -> Tensor:
    """So many blocks and the reserved one. Zeros, because padding reads the latter."""
    shape = (config.layers, blocks + 1, 2, config.kv_heads, limits.block_size, config.head_dim)
    size, dtype = math.prod(shape), FP8 if config.fp8_kv else dtype
    return torch.zeros(size + _POOL_SLACK, dtype=dtype, device=device.torch)[:size].view(shape)
