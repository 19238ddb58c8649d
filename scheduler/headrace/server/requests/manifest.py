"""The tensors that a stream of weights announces, and the file that their bytes go to.

Workers read tensors in an order of their own, and each rank its share. So the stream becomes a
safetensors file, which holds the server's memory to one message. The file has no name, so it cannot
outlive the server.
"""

import math
import os
import shutil
import struct
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from headrace.server.refusal import Refusal, Status, invalid
from headrace.v1 import admin_pb2 as api
from headrace.wire.weights import SharedTensor, SharedTensors, TensorFile

_ITEM_BYTES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3"], 1),
    **dict.fromkeys(["I16", "F16", "BF16"], 2),
    **dict.fromkeys(["I32", "F32"], 4),
    **dict.fromkeys(["I64", "F64"], 8),
}
_MAX_TENSORS = 1 << 17
_MAX_NAME_BYTES = 256
_MAX_AXES = 8
_MAX_BYTES = 1 << 44  # of one tensor
_HANDLE_BYTES = 64
_HEADER_LENGTH = struct.Struct("<Q")


class Manifest:
    def __init__(self, gpu_uuid: str) -> None:
        self.gpu_uuid = gpu_uuid
        self.tensors: dict[str, SharedTensor] = {}  # one that is not shared has no handle

    def extend(self, tensors: Iterable[api.Tensor]) -> None:
        for each in tensors:
            name, shape, shared = each.name, each.shape, each.shared
            if len(self.tensors) == _MAX_TENSORS:
                raise invalid(f"a manifest may list at most {_MAX_TENSORS} tensors")
            if not 0 < len(name.encode()) <= _MAX_NAME_BYTES or name == "__metadata__":
                raise invalid(f"a tensor needs a name of at most {_MAX_NAME_BYTES} bytes", name)
            if name in self.tensors:
                raise invalid("the manifest lists a tensor twice", name)
            if each.dtype not in _ITEM_BYTES:
                raise invalid(f"a tensor's dtype is none of {', '.join(_ITEM_BYTES)}", name)
            if len(shape) > _MAX_AXES or math.prod(filter(None, shape)) > _MAX_BYTES:
                raise invalid("a tensor's shape is too large", name)
            if len(shared.handle) != (_HANDLE_BYTES if self.gpu_uuid else 0):
                rule = f"tensors have handles, of {_HANDLE_BYTES} bytes, if gpu_uuid is set"
                raise invalid(f"{rule}, and only then", name)
            self.tensors[name] = SharedTensor(
                name, each.dtype, tuple(shape), shared.handle, shared.offset
            )

    def shared(self) -> SharedTensors:
        return SharedTensors(self.gpu_uuid, [*self.tensors.values()])


class Spool:
    """From the start it has its header and its whole length, so the workers can check it."""

    def __init__(self, manifest: Manifest) -> None:
        header: dict[str, dict[str, Any]] = {}
        size = 0
        # The widest items go first, so that all are aligned.
        for each in sorted(manifest.tensors.values(), key=lambda each: -_ITEM_BYTES[each.dtype]):
            span = size, (size := size + math.prod(each.shape) * _ITEM_BYTES[each.dtype])
            header[each.name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": span}
        text = msgspec.json.encode(header)
        text += b" " * (-len(text) % 8)
        start = _HEADER_LENGTH.size + len(text)
        spans = (header[name]["data_offsets"] for name in manifest.tensors)
        self._unwritten = deque((start + at, start + end) for at, end in spans if end > at)
        self.missing_bytes = size
        self._using = threading.Lock()  # a cancelled call's write may still be running
        try:
            if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
                raise OSError(f"they take {size} bytes, and {free} are free")
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(_HEADER_LENGTH.pack(len(text)) + text)
            self._file.truncate(start + size)
        except OSError as error:
            raise _no_room(error) from None
        self.source = TensorFile(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def write(self, data: bytes) -> None:
        if len(data) > self.missing_bytes:
            raise invalid("the stream has more data than its manifest announces")
        rest = memoryview(data)
        while rest:
            at, end = self._unwritten.popleft()
            try:
                with self._using:
                    written = os.pwrite(self._file.fileno(), rest[: end - at], at)
            except OSError as error:
                raise _no_room(error) from None
            if at + written < end:
                self._unwritten.appendleft((at + written, end))
            rest = rest[written:]
        self.missing_bytes -= len(data)

    def close(self) -> None:
        with self._using:
            self._file.close()


def _no_room(error: OSError) -> Refusal:
    reason = f"the weights cannot be stored in the server's TMPDIR: {error}"
    return Refusal(Status.RESOURCE_EXHAUSTED, reason)
