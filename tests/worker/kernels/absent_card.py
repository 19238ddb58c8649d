"""Starts the real worker for a card that is not there, and compiles the Triton kernels it launches.

Tensors lie on PyTorch's meta device, so a model of any size takes no memory and nothing runs. This
needs a process of its own, without Triton's interpreter, since it replaces Triton's driver.
"""

import sys
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from headrace.wire.settings import EngineSettings
from headrace.worker.backends.cuda.device import CudaDevice
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.kernels.lookup import look_up
from headrace.worker.loading.allocate import Departures, allocate
from headrace.worker.start import speculation
from headrace.worker.start.startup import start


class AbsentCard(CpuDevice):
    __class__ = CudaDevice  # for isinstance
    sm_count, keeps_packed = 108, True
    default_running = CudaDevice.default_running
    default_batch_tokens = CudaDevice.default_batch_tokens
    graphed_prefill_sizes = CudaDevice.graphed_prefill_sizes
    default_pool_bytes = CudaDevice.default_pool_bytes

    def __init__(self, capability):
        self.capability = capability

    def upload(self, target, array):
        pass

    def tensor(self, array):
        return super().tensor(array).to(self.torch)

    def download(self, tensor):
        return torch.zeros_like(tensor, device="cpu")

    def capture(self, launch):
        launch()
        return launch

    def spare_bytes(self):
        return 24 << 30

    @property
    def torch(self):
        return torch.device("meta")


class AbsentFlashInfer(Mock):
    def run(self, *_, out, **__):
        return out, out.new_empty(out.shape[:2], dtype=torch.float32)


def shared_bytes(folder, capability, flags, kernels=None):
    """The name and the shared memory of each launch.

    Given `kernels`, it takes only those and any with an FP8 argument, each at the fullest batch.
    """
    launches = _launches(folder, capability, flags)
    if kernels:
        first = {source.name: (source, *rest) for source, *rest in reversed(launches)}
        in_fp8 = [each.name for each, *_ in launches if "*fp8e4nv" in each.signature.values()]
        launches = [first[name] for name in {*kernels, *in_fp8}]
    return [(each[0].name, triton.compile(*each).metadata.shared) for each in launches]


def _launches(folder, capability, flags):
    """As arguments of `triton.compile`, and in order: warm-up begins with the fullest batch."""
    target, found = GPUTarget("cuda", 10 * capability[0] + capability[1], 32), {}

    def record(kernel, key, signature, device, constants, options, attributes, warmup):
        source = kernel.ASTSource(kernel, signature, constants, attributes)
        found[kernel, key] = source, target, vars(options)

    def unfilled(spec, device, dtype):
        return allocate(spec, device, dtype, Departures())

    driver = Mock(get_current_target=lambda: target, get_current_device=lambda: target)
    triton.runtime.driver.set_active(driver)
    sys.modules["flashinfer"] = AbsentFlashInfer()
    for costs in (speculation._LAYER_BYTES, speculation._TOKEN_COST):
        costs["meta"] = costs["cuda"]
    no_generator = Mock(manual_seed=lambda _: None)  # the meta device has none
    with (
        patch.object(triton.JITFunction, "_do_compile", record),
        patch("headrace.worker.start.choices.open_device", return_value=AbsentCard(capability)),
        patch("headrace.worker.start.models.random_weights", unfilled),
        patch("headrace.worker.loading.draft_heads.random_weights", unfilled),
        patch("headrace.worker.loading.draft_heads.torch", Generator=lambda _: no_generator),
        patch("headrace.worker.loading.draft_heads.fill_small_heads"),
        patch("headrace.worker.speculation.ngram.look_up", look_up),
        patch("headrace.worker.backends.cuda.paged.pinned"),
        patch("headrace.worker.kernels.runtime.nvrtc._cubin"),
        patch.multiple("headrace.worker.kernels.runtime.nvrtc.Kernel", load=Mock(), launch=Mock()),
    ):
        start(folder, EngineSettings(random_weights=True, **flags))
    return list(found.values())
