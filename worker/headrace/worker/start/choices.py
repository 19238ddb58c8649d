"""Decides what the settings leave open: the model as served, the device, the format, the limits."""

import os
import sysconfig
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.cuda.path import KernelPath
from headrace.worker.backends.parallel.group import claim_gpu
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.base.batch import Limits
from headrace.worker.base.device import Device
from headrace.worker.base.packed import Packing
from headrace.worker.loading.config import read_spec
from headrace.worker.model.specs import AttentionSpec, ModelSpec

_DEVICE_FILES = Path("/dev")


def served_spec(folder: Path, settings: EngineSettings) -> ModelSpec:
    """The checkpoint's model, with what the settings change in it."""
    spec = read_spec(folder)
    if settings.quantization:
        asked = Packing(8, floating=settings.quantization == "fp8")
        if spec.packing is None:
            spec = replace(spec, packing=asked)
        elif replace(spec.packing, group=None) != asked:
            raise StartupError(
                f"--quantization {asked}: the checkpoint is already {spec.packing}; drop the flag"
            )

    def served(mixer: AttentionSpec) -> AttentionSpec:
        matters = mixer.window and mixer.window < (settings.max_model_len or spec.context_len)
        window = mixer.window if matters else None
        return replace(mixer, window=window, fp8_kv=settings.kv_cache_dtype == "fp8")

    return spec.with_attention(served)


def require_gpu(asked_by: str) -> None:
    if not _sees_gpu():
        raise StartupError(f"{asked_by} needs a GPU, and this PyTorch sees none")
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # the first from a PyTorch without CUDA
        cause = " ".join(str(error).split())
        raise StartupError(
            f"there is a GPU, but PyTorch {torch.__version__} cannot use it: {cause} "
            "(--device cpu serves without it)"
        ) from None
    if missing := [name for name in ("flashinfer", "triton", "cuda") if not find_spec(name)]:
        raise StartupError(
            f"a GPU needs the package {missing[0]}: install 'headrace[cuda]', "
            "or serve with --device cpu"
        )
    # FlashInfer runs ninja from PATH, and pip has put it beside this Python.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _sees_gpu() -> bool:
    """Also one that PyTorch cannot use, such as behind a driver that is too old."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.is_available() or (not hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*")))


def open_device(settings: EngineSettings, rank: int = 0) -> Device:
    if settings.device != "cpu" and settings.tensor_parallel > 1 and not settings.share_gpu:
        claim_gpu(rank, settings.tensor_parallel)
    if settings.device == "cpu" or (settings.device == "auto" and not _sees_gpu()):
        if settings.tensor_parallel > 1:  # the ranks share the cores
            torch.set_num_threads(max(1, torch.get_num_threads() // settings.tensor_parallel))
        return CpuDevice()
    require_gpu("--device cuda")
    from headrace.worker.backends.cuda.device import CudaDevice

    sharers = settings.tensor_parallel if settings.share_gpu else 1
    return CudaDevice(settings.gpu_memory_fraction / sharers, uses_graphs(settings))


def uses_graphs(settings: EngineSettings) -> bool:
    return settings.cuda_graphs and not settings.share_gpu


def choose_dtype(settings: EngineSettings, spec: ModelSpec, device: Device) -> torch.dtype:
    name: str = settings.dtype
    if device.torch.type == "cpu":
        name = "float32" if name == "auto" else name
    elif name == "auto":
        # Quantizing has cost far more than float16's extra bits, and the fastest kernels need this.
        name = "float16" if spec.dtype == "float16" and not spec.packing else "bfloat16"
    elif name == "float32":
        raise StartupError("--dtype float32 runs on the CPU only; a GPU takes bfloat16 or float16")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def takes_hopper_path(settings: EngineSettings, device: Device, dtype: torch.dtype) -> bool:
    if device.torch.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device.torch)
    return KernelPath(capability, dtype, settings.kernels).is_hopper


def paces_steps(settings: EngineSettings, spec: ModelSpec, device: Device) -> bool:
    """Whether steps get a time limit. Unasked, only where small mixed steps are known to be cheap.

    Other paths give their decoding rows to a prompt kernel, and drafts would share the time.
    """
    return bool(settings.max_step_ms) or (
        takes_hopper_path(settings, device, choose_dtype(settings, spec, device))
        and uses_graphs(settings)
        and settings.tensor_parallel == 1
        and not settings.speculate
    )


def decide_limits(settings: EngineSettings, spec: ModelSpec, device: Device) -> Limits:
    length = settings.max_model_len or spec.context_len
    if length > (most := spec.longest_context):
        raise StartupError(f"--max-model-len {length} is beyond the model's context of {most}")
    usual_tokens = max(device.default_batch_tokens, settings.max_running or 0)
    batch_tokens = settings.max_batch_tokens or usual_tokens
    max_running = settings.max_running or min(device.default_running, batch_tokens)
    if max_running > batch_tokens:
        raise StartupError(f"--max-running {max_running} exceeds --max-batch-tokens {batch_tokens}")
    return Limits(
        max_model_len=length,
        max_running=max_running,
        max_batch_tokens=batch_tokens,
        block_size=settings.block_size,
        splits_chunks=paces_steps(settings, spec, device),
    )
