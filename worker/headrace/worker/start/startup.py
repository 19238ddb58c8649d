"""From settings and a checkpoint to a warm runner."""

from pathlib import Path

import torch
from msgspec import structs

from headrace.wire.errors import StartupError
from headrace.wire.plan import Capacity
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.parallel.group import join_ranks
from headrace.worker.base.batch import Limits
from headrace.worker.model.specs import ModelSpec
from headrace.worker.start import choices, speculation
from headrace.worker.start.adapters import add_adapters, check_adapters
from headrace.worker.start.models import find_models, load_models
from headrace.worker.start.sizing import cache_windows
from headrace.worker.start.timing import measure_costs
from headrace.worker.start.updates import Updater
from headrace.worker.start.warmup import Warm, warm_up
from headrace.worker.step.host_pool import check_offload
from headrace.worker.step.runner import Runner
from headrace.worker.step.tables import Tables


def start(
    folder: Path, settings: EngineSettings, rank: int = 0, rendezvous: str = ""
) -> tuple[Runner, Capacity]:
    """With tensor parallelism, the ranks find each other through the file `rendezvous`."""
    _check_flags(settings)
    spec = choices.served_spec(folder, settings)
    check_adapters(folder, settings)
    sources = find_models(folder, spec, settings, rank)
    device = choices.open_device(settings, rank)
    dtype = choices.choose_dtype(settings, spec, device)
    offered = choices.decide_limits(settings, spec, device)
    if sources.head:
        offered = speculation.with_drafts(offered, (sources.head.spec.drafts,))
    elif settings.speculate:
        offered = speculation.with_drafts(offered)
    if settings.tensor_parallel > 1:
        join_ranks(rendezvous, rank, settings, device)
    limits = speculation.with_room_for_drafts(offered)
    tables = Tables(device, limits, cache_windows(spec, sources.drafts_from_kv))
    forwards, drafters = load_models(sources, tables, dtype, settings)
    handlers, pool_zeros = {}, None
    if settings.admin:
        served = forwards[0].decoder
        updater = Updater(folder, settings, device, served.spec, served.weights, drafters)
        handlers, pool_zeros = updater.handlers, updater.sleeper.zeros
    handlers |= add_adapters(forwards[0], settings)
    warm = warm_up(forwards, settings, offered, pool_zeros)
    warm.runner.handlers |= handlers
    return warm.runner, _capacity(warm, spec, dtype, offered, settings)


def _check_flags(settings: EngineSettings) -> None:
    if settings.kv_offload_gib:
        check_offload(settings)
    if settings.deterministic and settings.tensor_parallel > 1:
        raise StartupError(
            "--deterministic does not work with --tensor-parallel: "
            "an all-reduce adds in an order that depends on the batch"
        )


def _capacity(
    warm: Warm, spec: ModelSpec, dtype: torch.dtype, offered: Limits, settings: EngineSettings
) -> Capacity:
    served = warm.runner.forward
    capacity = Capacity(
        vocab_size=spec.vocab_size,
        max_model_len=offered.max_model_len,
        max_running=warm.max_running,
        max_batch_tokens=offered.max_batch_tokens,
        block_size=offered.block_size,
        caches=warm.caches,
        states=warm.states,
        architecture=spec.architecture,
        hidden_size=spec.hidden_size,
        has_head=served.decoder.spec.has_head,
        dtype=str(dtype).removeprefix("torch."),
        device=served.device.name,
        gpu_uuid=served.device.uuid,
        quantization=str(spec.packing or ""),
        kv_cache_dtype=str(served.pools.kv_dtype).removeprefix("torch."),
        drafts=offered.drafts,
    )
    if settings.deterministic:  # its prompts go through the kernel for decoding
        capacity = structs.replace(capacity, snapshot_spacing=None)
    if settings.speculate:
        draft_costs = speculation.estimate_costs(served, warm.drafter)
        capacity = structs.replace(capacity, draft_costs=draft_costs)
    if choices.paces_steps(settings, spec, served.device):
        step_costs = measure_costs(Runner(served, warm.runner.sampler), capacity)
        capacity = structs.replace(capacity, step_costs=step_costs)
    return capacity
