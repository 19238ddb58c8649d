"""From settings and a checkpoint to a warm runner."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from msgspec import structs

from headrace.wire.errors import StartupError
from headrace.wire.plan import Capacity
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.parallel.group import join_ranks
from headrace.worker.backends.parallel.ops import ParallelOps
from headrace.worker.backends.plain.attention import plain_mixers
from headrace.worker.backends.plain.deterministic import DeterministicOps, deterministic_mixers
from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.device import Device
from headrace.worker.loading.allocate import check_weights_fit
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.fill import as_stored, load_weights
from headrace.worker.loading.padding import Repadded
from headrace.worker.loading.random_weights import random_weights
from headrace.worker.loading.sharding import shard
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.seam import Ops
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Weights
from headrace.worker.start import choices, draft_heads, speculation
from headrace.worker.start.adapters import add_adapters, check_adapters
from headrace.worker.start.sizing import cache_windows
from headrace.worker.start.timing import measure_costs
from headrace.worker.start.updates import Updater
from headrace.worker.start.warmup import warm_up
from headrace.worker.step.forward import Forward
from headrace.worker.step.host_pool import check_offload
from headrace.worker.step.runner import Runner
from headrace.worker.step.tables import Tables

log = logging.getLogger(__name__)

_Loader = Callable[[ModelSpec, Device, torch.dtype], Weights]


def start(
    folder: Path, settings: EngineSettings, rank: int = 0, rendezvous: str = ""
) -> tuple[Runner, Capacity]:
    """With tensor parallelism, the ranks find each other through the file `rendezvous`."""
    if settings.kv_offload_gib:
        check_offload(settings)
    if settings.deterministic and settings.tensor_parallel > 1:
        raise StartupError(
            "--deterministic does not work with --tensor-parallel: "
            "an all-reduce adds in an order that depends on the batch"
        )
    spec = choices.served_spec(folder, settings)
    check_adapters(folder, settings)
    head = draft_heads.find_head(folder, spec, settings, rank)
    models = [(folder, spec), *([] if head else speculation.draft_model(settings, folder, spec))]
    shards = shard([each for _, each in models], rank, settings.tensor_parallel)
    loaders: list[_Loader] = [random_weights] * len(models)
    if not settings.random_weights:
        checkpoints = [Checkpoint(folder), *(Repadded(*each) for each in models[1:])]
        loaders = [partial(load_weights, each) for each in checkpoints]
        shards = list(map(as_stored, shards, checkpoints))
        draft_heads.mention_unused_head(checkpoints[0], settings)
    device = choices.open_device(settings, rank)
    dtype = choices.choose_dtype(settings, spec, device)
    offered = choices.decide_limits(settings, spec, device)
    if head:
        offered = speculation.with_drafts(offered, (head.spec.drafts,))
    elif settings.speculate:
        offered = speculation.with_drafts(offered)
    limits = speculation.with_room_for_drafts(offered)
    if settings.tensor_parallel > 1:
        join_ranks(rendezvous, rank, settings, device)
    tables = Tables(device, limits, cache_windows(spec, drafts_from_kv=bool(head or models[1:])))
    own, *others = zip(loaders, shards, strict=True)
    served = _load_model(*own, tables, dtype, settings.kernels, settings.deterministic)
    # Drafts change no answer, so their model need not be deterministic.
    load_drafter = partial(
        _load_model, tables=tables, dtype=dtype, kernels=settings.kernels, deterministic=False
    )
    drafts = [load_drafter(*each) for each in others]
    forward = Forward(served, tables, head_layers=head.spec.layers if head else ())
    of_head = [draft_heads.attach(head, forward, load_drafter)] if head else []
    handlers, zeros = {}, None
    if settings.admin:
        updater = Updater(folder, settings, device, served.spec, served.weights, drafts + of_head)
        handlers, zeros = updater.handlers, updater.sleeper.zeros
    forwards = [forward, *(Forward(each, tables, is_draft=True) for each in drafts)]
    handlers |= add_adapters(forward, settings)
    runner, caches, states, max_running, drafter = warm_up(forwards, settings, offered, zeros)
    runner.handlers |= handlers
    draft_costs = speculation.estimate_costs(forwards[0], drafter) if settings.speculate else None
    sizes = asdict(replace(offered, max_running=max_running))
    del sizes["splits_chunks"]
    capacity = Capacity(
        **sizes,
        vocab_size=spec.vocab_size,
        caches=caches,
        states=states,
        architecture=spec.architecture,
        hidden_size=spec.hidden_size,
        has_head=served.spec.has_head,
        dtype=str(dtype).removeprefix("torch."),
        device=device.name,
        gpu_uuid=device.uuid,
        quantization=str(spec.packing or ""),
        kv_cache_dtype=str(runner.forward.pools.kv_dtype).removeprefix("torch."),
        draft_costs=draft_costs,
    )
    if settings.max_step_ms:
        costs = measure_costs(Runner(runner.forward, runner.sampler), capacity)
        capacity = structs.replace(capacity, step_costs=costs)
    return runner, capacity


def _load_model(
    load: _Loader,
    spec: ModelSpec,
    tables: Tables,
    dtype: torch.dtype,
    kernels: str,
    deterministic: bool,
) -> Decoder:
    device, limits = tables.device, tables.limits
    check_weights_fit(spec, device, dtype)
    began = time.perf_counter()
    # Importing and compiling kernels takes about as long as copying weights, so they overlap.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, spec, device, dtype)
        if device.torch.type == "cpu" and deterministic:
            ops: Ops = DeterministicOps()
            mixers = deterministic_mixers(spec, limits, device)
            description = "deterministic PyTorch on the CPU"
        elif device.torch.type == "cpu":
            ops = PlainOps()
            mixers, description = plain_mixers(spec, limits, device), "plain PyTorch on the CPU"
        else:
            from headrace.worker.backends.cuda.assembly import Assembly
            from headrace.worker.backends.cuda.device import CudaDevice

            assert isinstance(device, CudaDevice)
            assembly = Assembly(spec, limits, device, dtype, kernels, deterministic)
            ops, mixers, description = assembly.backend()
            ops.arrange(loading.result())
            device.finish_loading()
        weights = loading.result()
    log.info("loaded in %.1f s; %s", time.perf_counter() - began, description)
    ops = ParallelOps(ops) if spec.ranks > 1 else ops
    return Decoder(spec, weights, ops, mixers)
