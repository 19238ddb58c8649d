"""What LoRA adapters change in the worker's start."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.wire.adapters import FillAdapter, count_slots, first_adapters
from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.adapted import AdaptedOps
from headrace.worker.backends.parallel.ops import ParallelOps
from headrace.worker.backends.plain.lora import PlainLora
from headrace.worker.loading.adapters import Adapters, slot_bytes
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.model.adapters import LoraOps, Routes
from headrace.worker.model.seam import Ops
from headrace.worker.model.weights import Weights
from headrace.worker.start.choices import takes_hopper_path
from headrace.worker.step.forward import Forward
from headrace.worker.step.routing import RoutedGraphs, Routing

log = logging.getLogger(__name__)


def check_adapters(folder: Path, settings: EngineSettings) -> None:
    """Refuses what adapters do not go with, before any weights load."""
    if not count_slots(settings):
        return
    if settings.deterministic:
        raise StartupError(
            "--deterministic does not work with --lora or --max-loras: "
            "a batch with adapters takes other kernels than one without"
        )
    if settings.kv_cache_dtype == "fp8" and not settings.random_weights:
        _refuse_kv_scales(Checkpoint(folder))


def check_update(checkpoint: Checkpoint, weights: Weights, settings: EngineSettings) -> None:
    """Refuses new weights that the adapters, which stay as they are, would no longer fit."""
    if not count_slots(settings):
        return
    if settings.kv_cache_dtype == "fp8":
        _refuse_kv_scales(checkpoint)
    if any(each.order is not None for layer in weights.layers for each in layer.linears.values()):
        raise StartupError(
            "with --lora or --max-loras, weights in activation order take no update: "
            "the adapters are laid out in the old order"
        )


def _refuse_kv_scales(checkpoint: Checkpoint) -> None:
    """They are folded into the weights, and an adapter's share would miss them."""
    if any(name.endswith((".k_scale", ".v_scale", ".kv_scale")) for name in checkpoint.modules):
        raise StartupError(
            "--lora and --max-loras do not work with --kv-cache-dtype fp8 "
            "where the checkpoint has KV scales of its own"
        )


def add_adapters(forward: Forward, settings: EngineSettings) -> dict[type, Callable[[Any], None]]:
    """Makes the slots, fills those of --lora, and lets a forward pass that is not warm use them.

    Returns the handlers of the commands that change them.
    """
    if not (slots := count_slots(settings)):
        return {}
    decoder, device, rank = forward.decoder, forward.device, settings.max_lora_rank
    size = slots * slot_bytes(decoder.spec, rank, forward.hidden.dtype)
    room = f"{slots} adapters of up to rank {rank} take {size / 2**30:.2f} GiB"
    if size > device.spare_bytes():
        raise StartupError(f"{room}, which do not fit: lower --max-loras or --max-lora-rank")
    log.info("%s", room)
    adapters = Adapters(decoder.spec, decoder.weights, device, slots, rank)
    for slot, folder in enumerate(first_adapters(settings).values()):
        adapters.fill(slot, folder)

    # Each rank adds its own share of an adapter, before the ranks' results are summed.
    own = decoder.ops.own if isinstance(decoder.ops, ParallelOps) else decoder.ops
    routes = Routes(device, slots, forward.limits.max_batch_tokens)
    ops = AdaptedOps(own, _lora_ops(forward, settings, own, routes, adapters), adapters.stacks)
    forward.decoder = replace(decoder, ops=ParallelOps(ops) if decoder.spec.ranks > 1 else ops)
    forward.routing = Routing(ops, routes, forward.tables)
    forward.graphs = RoutedGraphs(forward.routing)
    return {FillAdapter: lambda order: adapters.fill(order.slot, Path(order.folder))}


def _lora_ops(
    forward: Forward, settings: EngineSettings, own: Ops, routes: Routes, adapters: Adapters
) -> LoraOps:
    if (device := forward.device).torch.type == "cpu":
        return PlainLora(own, routes)
    from headrace.worker.backends.cuda.device import CudaDevice
    from headrace.worker.backends.cuda.lora import CudaLora, lora_matvecs

    assert isinstance(device, CudaDevice)
    on_hopper_path = takes_hopper_path(settings, device, forward.hidden.dtype)
    matvecs = lora_matvecs(adapters.stacks.values(), device.sm_count) if on_hopper_path else []
    inside = sorted({f"{each.product.name} at up to {each.tokens} tokens" for each in matvecs})
    log.info("adapters run in Triton, or inside the GEMV: %s", ", ".join(inside) or "never")
    return CudaLora(own, routes, matvecs)
