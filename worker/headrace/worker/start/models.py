"""Finds the served model and whatever drafts for it, and loads them with their backends."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from headrace.wire.settings import EngineSettings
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
from headrace.worker.start import draft_heads, speculation
from headrace.worker.step.forward import Forward
from headrace.worker.step.tables import Tables

log = logging.getLogger(__name__)

_Loader = Callable[[ModelSpec, Device, torch.dtype], Weights]


class Source(NamedTuple):
    load: _Loader
    spec: ModelSpec  # of this rank


class Sources(NamedTuple):
    served: Source
    draft_models: list[Source]  # at most one, and none beside a head
    head: draft_heads.Head | None

    @property
    def drafts_from_kv(self) -> bool:
        return bool(self.head or self.draft_models)


def find_models(folder: Path, spec: ModelSpec, settings: EngineSettings, rank: int) -> Sources:
    """Reads only configs and headers, so a wrong checkpoint is refused before the device opens."""
    head = draft_heads.find_head(folder, spec, settings, rank)
    drafts = [] if head else speculation.draft_model(settings, folder, spec)
    shards = shard([spec, *(each for _, each in drafts)], rank, settings.tensor_parallel)
    if settings.random_weights:
        served, *others = (Source(random_weights, each) for each in shards)
    else:
        checkpoints = [Checkpoint(folder), *(Repadded(*each) for each in drafts)]
        served, *others = (
            Source(partial(load_weights, checkpoint), as_stored(each, checkpoint))
            for each, checkpoint in zip(shards, checkpoints, strict=True)
        )
        draft_heads.mention_unused_head(checkpoints[0], settings)
    return Sources(served, others, head)


def load_models(
    sources: Sources, tables: Tables, dtype: torch.dtype, settings: EngineSettings
) -> tuple[list[Forward], list[Decoder]]:
    """The served model's forward pass, then a draft model's; and the decoders that draft."""
    load = partial(_load_model, tables=tables, dtype=dtype, kernels=settings.kernels)
    served, head = load(*sources.served, deterministic=settings.deterministic), sources.head
    drafters = [load(*each) for each in sources.draft_models]
    forwards = [Forward(served, tables, head_layers=head.spec.layers if head else ())]
    forwards += [Forward(each, tables, is_draft=True) for each in drafters]
    if head:
        drafters.append(draft_heads.attach(head, forwards[0], load))
    return forwards, drafters


def _load_model(
    load: _Loader,
    spec: ModelSpec,
    tables: Tables,
    dtype: torch.dtype,
    kernels: str,
    deterministic: bool = False,  # drafts change no answer, so a drafter need not be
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
            from headrace.worker.backends.cuda.cublas import load_cublas_kernels
            from headrace.worker.backends.cuda.device import CudaDevice

            assert isinstance(device, CudaDevice)
            assembly = Assembly(spec, limits, device, dtype, kernels, deterministic)
            ops, mixers, description = assembly.backend()
            ops.arrange(loading.result())
            if assembly.target.has_wgmma and not deterministic:
                load_cublas_kernels(spec, dtype, device, limits.max_batch_tokens)
            device.finish_loading()
        weights = loading.result()
    log.info("loaded in %.1f s; %s", time.perf_counter() - began, description)
    ops = ParallelOps(ops) if spec.ranks > 1 else ops
    return Decoder(spec, weights, ops, mixers)
