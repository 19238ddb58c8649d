"""Builds a decoder: its weights and the kernels that will run them."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.parallel.ops import ParallelOps
from headrace.worker.backends.plain.attention import plain_mixers
from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.device import Device
from headrace.worker.base.limits import Limits
from headrace.worker.loading.allocate import weight_bytes
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.fill import load_weights
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.seam import Mixers, Ops
from headrace.worker.model.specs import ModelSpec

log = logging.getLogger(__name__)
_GIB = 1 << 30


def check_weights_fit(spec: ModelSpec, device: Device, dtype: torch.dtype) -> None:
    needed, spare = weight_bytes(spec, device, dtype), device.spare_bytes()
    if needed > spare:
        raise StartupError(
            f"the weights take {needed / _GIB:.1f} GiB, "
            f"but {device.name} has {max(spare, 0) / _GIB:.1f} GiB for the worker"
        )
    form = str(spec.packing or dtype).removeprefix("torch.")
    if spec.packing and not device.keeps_packed:
        form = f"widened {form}"
    log.info("loading %.2f GiB of %s weights onto %s", needed / _GIB, form, device.name)


def load_decoder(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    settings: EngineSettings,
    limits: Limits,
    device: Device,
    dtype: torch.dtype,
) -> Decoder:
    check_weights_fit(spec, device, dtype)
    began = time.perf_counter()
    # Importing and compiling kernels takes about as long as copying weights, so they overlap.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_weights, checkpoint, spec, device, dtype)
        ops, mixers, description = _build_backend(spec, settings, limits, device, dtype)
        weights = loading.result()
    log.info("loaded in %.1f s; %s", time.perf_counter() - began, description)
    return Decoder(spec, weights, ParallelOps(ops) if spec.ranks > 1 else ops, mixers)


def _build_backend(
    spec: ModelSpec,
    settings: EngineSettings,
    limits: Limits,
    device: Device,
    dtype: torch.dtype,
) -> tuple[Ops, Mixers, str]:
    if device.torch.type == "cpu":
        return PlainOps(), plain_mixers(spec, limits, device), "plain PyTorch on the CPU"
    from headrace.worker.backends.cuda.assembly import Assembly
    from headrace.worker.backends.cuda.device import CudaDevice

    assert isinstance(device, CudaDevice)
    return Assembly(spec, limits, device, dtype).backend(settings.kernels == "general")
