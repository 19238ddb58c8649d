"""Sleep and CUDA IPC through cuda-bindings and driver.c. Takes an old and a new checkpoint."""

import ctypes
import gc
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from headrace.client.sharing import share
from headrace.wire.errors import StartupError
from headrace.wire.weights import SharedTensor, SharedTensors
from headrace.worker.backends.cuda.memory import CudaMemory
from headrace.worker.backends.plain.device import CpuDevice
from tests.worker.updating import Rank, bits

DRIVER = ctypes.CDLL("libcuda.so.1")
FREE = ctypes.c_size_t.in_dll(DRIVER, "free_bytes")


class OnCard(torch.Tensor):
    device = SimpleNamespace(type="cuda", index=0)


def counter(name):
    return ctypes.c_int.in_dll(DRIVER, name).value


def on_card(tensors):
    """Three to an allocation, as PyTorch's allocator would put them."""
    for index, (name, tensor) in enumerate(tensors.items()):
        if index % 3 == 0:
            base = ctypes.c_uint64()
            assert not DRIVER.cuMemAlloc_v2(ctypes.byref(base), 3 << 20)
        cells = (ctypes.c_char * tensor.nbytes).from_address(base.value + (index % 3 << 20))
        placed = torch.frombuffer(cells, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
        yield name, placed.as_subclass(OnCard)


def as_message(shared, **changes):
    """The changes are to the last tensor."""
    *others, last = (SharedTensor(*each) for each in shared.tensors)
    return SharedTensors(shared.gpu_uuid, [*others, msgspec.structs.replace(last, **changes)])


def main(old, new):
    torch.cuda.synchronize = lambda: None
    torch.cuda.mem_get_info = lambda: (FREE.value, 0)
    total, tensors, expected = FREE.value, load_file(new / "model.safetensors"), Rank(new)
    CpuDevice.memory = CudaMemory(torch.device("cpu"))
    served = Rank(old)
    sleeper, before = served.updater.sleeper, bits(served.weights)
    pool = sleeper.zeros((3 << 20,), torch.uint8).fill_(1)

    sleeper.sleep(keep_weights=True)
    assert FREE.value == total
    FREE.value = 3 << 20  # enough for the weights alone
    with pytest.raises(StartupError, match="stays asleep"):
        sleeper.wake()
    assert FREE.value == 3 << 20
    FREE.value = total
    sleeper.wake()
    assert bits(served.weights) == before and not pool.any()

    with pytest.raises(ValueError, match="expandable_segments"):
        share([("unknown to the driver", torch.ones(1).as_subclass(OnCard))])
    shared = share(on_card(tensors))
    assert counter("synchronized") == 1 and shared.gpu_uuid.startswith("GPU-abababab-abab-")
    for changes, cause in [
        ({"handle": bytes(64)}, "CUDA_ERROR_INVALID_HANDLE"),
        ({"handle": b"short"}, "5 bytes"),
        ({"offset": 3 << 20}, "ends beyond"),
    ]:
        with pytest.raises(StartupError, match=cause):
            served.updater.fill(as_message(shared, **changes))
    assert bits(served.weights) == before
    sleeper.sleep(keep_weights=False)
    served.updater.fill(as_message(shared))
    assert bits(served.weights) == bits(expected.weights)

    del CpuDevice.memory, served, sleeper, expected
    gc.collect()
    assert FREE.value == total
    assert not any(map(counter, ["handles", "reserved", "opened", "contexts"]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
