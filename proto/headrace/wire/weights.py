"""The commands that change a worker's weights, or move them off its device."""

from msgspec import Struct


class Folder(Struct, frozen=True, tag=True, array_like=True):
    """A checkpoint."""

    path: str


class TensorFile(Struct, frozen=True, tag=True, array_like=True):
    """One safetensors file, with no config beside it."""

    path: str


class SharedTensor(Struct, frozen=True, array_like=True):
    """A contiguous tensor in another process's GPU memory."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    handle: bytes  # the CUipcMemHandle of its allocation
    offset: int  # in bytes, within that


class SharedTensors(Struct, frozen=True, tag=True, array_like=True):
    gpu_uuid: str  # as NVML spells it
    tensors: list[SharedTensor]


WeightsSource = Folder | TensorFile | SharedTensors


class CheckWeights(Struct, tag=True, array_like=True):
    """Judges names, shapes and number formats. A file's values may still be missing."""

    source: WeightsSource


class FillWeights(Struct, tag=True, array_like=True):
    """Overwrites the weights in place."""

    source: WeightsSource


class Sleep(Struct, tag=True, array_like=True):
    """Frees the device's memory."""

    keep_weights: bool = True


class Wake(Struct, tag=True, array_like=True):
    pass


WeightsCommand = CheckWeights | FillWeights | Sleep | Wake
