"""Without a GPU, the kernels' tests run on an emulator, and those marked `needs_gpu` skip."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")
    if item.get_closest_marker("hopper") and HAS_GPU and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("these kernels need Hopper")


@pytest.fixture(scope="session")
def any_device():
    if HAS_GPU:
        from headrace.worker.backends.cuda.device import CudaDevice

        yield CudaDevice(memory_fraction=0.9)
        return
    from headrace.worker.backends.plain.device import CpuDevice
    from tests.worker.kernels import emulator

    with pytest.MonkeyPatch.context() as patch:
        emulator.install(patch)
        yield CpuDevice()


@pytest.fixture
def device(any_device):
    torch.manual_seed(0)
    return any_device
