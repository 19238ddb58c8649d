"""Builds a decoder: its weights and the kernels that will run them."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.parallel.ops import ParallelOps
from headrace.worker.backends.plain.ops import PlainAttention, PlainOps
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import ModelConfig
from headrace.worker.loading.fill import load_weights, weight_bytes
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.rope import rope_table
from headrace.worker.model.seam import Backend, Device, Limits

log = logging.getLogger(__name__)
_GIB = 1 << 30


def check_weights_fit(config: ModelConfig, device: Device, dtype: torch.dtype) -> None:
    needed, spare = weight_bytes(config, device, dtype), device.spare_bytes()
    if needed > spare:
        raise StartupError(
            f"the weights take {needed / _GIB:.1f} GiB, "
            f"but {device.name} has {max(spare, 0) / _GIB:.1f} GiB for the worker"
        )
    form = str(config.packing or dtype).removeprefix("torch.")
    if config.packing and not device.keeps_packed:
        form = f"widened {form}"
    log.info("loading %.2f GiB of %s weights onto %s", needed / _GIB, form, device.name)


def load_decoder(
    checkpoint: Checkpoint,
    config: ModelConfig,
    settings: EngineSettings,
    limits: Limits,
    device: Device,
    dtype: torch.dtype,
) -> Decoder:
    check_weights_fit(config, device, dtype)
    began = time.perf_counter()
    # Importing and compiling kernels takes about as long as copying weights, so they overlap.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_weights, checkpoint, config, device, dtype)
        backend = _build_backend(config, settings, limits, device, dtype)
        weights = loading.result()
    log.info("loaded in %.1f s; %s", time.perf_counter() - began, backend.description)
    ops = ParallelOps(backend.ops) if config.ranks > 1 else backend.ops
    return Decoder(weights, ops, backend.attention)


def _build_backend(
    config: ModelConfig,
    settings: EngineSettings,
    limits: Limits,
    device: Device,
    dtype: torch.dtype,
) -> Backend:
    rope = rope_table(config.rope, config.head_dim, limits.max_model_len, device.torch)
    if device.torch.type == "cpu":
        attention = PlainAttention(device, rope, limits.block_size, config.window)
        return Backend(PlainOps(), attention, "plain PyTorch on the CPU")
    from headrace.worker.backends.cuda.assembly import Assembly
    from headrace.worker.backends.cuda.device import CudaDevice

    assert isinstance(device, CudaDevice)
    return Assembly(config, limits, device, dtype, rope).backend(settings.kernels == "general")
