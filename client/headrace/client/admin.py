"""The client of AdminService, for a trainer. It takes PyTorch's tensors without importing torch."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, Unpack

from headrace.client.connection import DEFAULT_TARGET, Connection, ConnectionOptions
from headrace.client.errors import translate_errors
from headrace.client.sharing import SharedTensor, dtype_name, share
from headrace.v1 import admin_pb2 as pb
from headrace.v1.admin_pb2_grpc import AdminServiceStub

Mode = Literal["drain", "abort", "keep"]
Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_MODES = {"drain": pb.PAUSE_MODE_DRAIN, "abort": pb.PAUSE_MODE_ABORT, "keep": pb.PAUSE_MODE_KEEP}
_MESSAGE_BYTES = 1 << 20
_FRAMING_BYTES = 16  # at least what a message adds to its data, or to an entry of the manifest
_PIECE_ELEMENTS = 8 << 20  # So many are copied to the host at once.
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class _OneServer(Connection):
    """Calls are neither spread over an address's replicas nor kept in memory for a retry."""

    def _service_config(self) -> dict[str, object]:
        return {}

    def _channel_options(self) -> list[tuple[str, str | int]]:
        return [*super()._channel_options(), ("grpc.enable_retries", 0)]


class AdminClient:
    """Controls one server. Each call returns its status afterwards, or raises `HeadraceError`.

    `mode` says what becomes of running requests: they finish first, fail, or go on afterwards.
    """

    def __init__(self, target: str = DEFAULT_TARGET, **options: Unpack[ConnectionOptions]) -> None:
        if options.get("retries"):
            raise ValueError("admin calls are never retried")
        self._connection = _OneServer(target, **options)
        self._channel = self._connection.open()
        self._stub = AdminServiceStub(self._channel)

    def status(self, *, timeout_s: float | None = None) -> pb.ServerStatus:
        return self._call(self._stub.GetStatus, pb.GetStatusRequest(), timeout_s)

    def pause(self, mode: Mode = "drain", *, timeout_s: float | None = None) -> pb.ServerStatus:
        return self._call(self._stub.Pause, pb.PauseRequest(mode=_mode(mode)), timeout_s)

    def resume(self, *, timeout_s: float | None = None) -> pb.ServerStatus:
        return self._call(self._stub.Resume, pb.ResumeRequest(), timeout_s)

    def reset_prefix_cache(self, *, timeout_s: float | None = None) -> pb.ServerStatus:
        return self._call(self._stub.ResetPrefixCache, pb.ResetPrefixCacheRequest(), timeout_s)

    def update_weights(
        self,
        weights: Tensors | str | os.PathLike[str],
        *,
        version: str | int = "",
        mode: Mode = "drain",
        same_gpu: bool = False,
        timeout_s: float | None = None,
    ) -> pb.ServerStatus:
        """Takes `named_parameters()`, a state dict, or a folder on the server's machine.

        With `same_gpu`, the server reads the tensors where they are. Otherwise they are streamed.
        """
        version, how = str(version), _mode(mode)
        if isinstance(weights, str | os.PathLike):
            request = pb.UpdateWeightsRequest(folder=os.fspath(weights), version=version, mode=how)
            return self._call(self._stub.UpdateWeights, request, timeout_s)
        named = _named(weights)
        first = pb.StreamWeightsRequest(version=version, mode=how)
        if same_gpu:
            shared = share(named)  # it keeps the memory alive
            first.gpu_uuid, named = shared.gpu_uuid, []
            manifest = [*map(_shared_entry, shared.tensors)]
        else:
            manifest = [_entry(name, tensor) for name, tensor in named]
        room = min(_MESSAGE_BYTES, self.status(timeout_s=timeout_s).max_request_bytes)
        return self._stream(_messages(first, manifest, named, room - _FRAMING_BYTES), timeout_s)

    def sleep(
        self, mode: Mode = "drain", *, keep_weights: bool = True, timeout_s: float | None = None
    ) -> pb.ServerStatus:
        """Frees the server's GPU memory. Without `keep_weights`, it needs an update afterwards."""
        request = pb.SleepRequest(mode=_mode(mode), discard_weights=not keep_weights)
        return self._call(self._stub.Sleep, request, timeout_s)

    def wake(self, *, timeout_s: float | None = None) -> pb.ServerStatus:
        return self._call(self._stub.Wake, pb.WakeRequest(), timeout_s)

    def load_adapter(
        self, name: str, folder: str | os.PathLike[str], *, timeout_s: float | None = None
    ) -> pb.ServerStatus:
        """The folder is on the server's machine."""
        request = pb.LoadAdapterRequest(name=name, folder=os.fspath(folder))
        return self._call(self._stub.LoadAdapter, request, timeout_s)

    def unload_adapter(self, name: str, *, timeout_s: float | None = None) -> pb.ServerStatus:
        return self._call(self._stub.UnloadAdapter, pb.UnloadAdapterRequest(name=name), timeout_s)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, method: Callable[..., pb.ServerStatus], request: object, timeout_s: float | None
    ) -> pb.ServerStatus:
        with translate_errors():
            return self._connection.start(method, request, timeout_s)

    def _stream(
        self, messages: Iterator[pb.StreamWeightsRequest], timeout_s: float | None
    ) -> pb.ServerStatus:
        """gRPC takes the messages on a thread of its own, and would hide what they raise."""
        failures: list[Exception] = []

        def watched() -> Iterator[pb.StreamWeightsRequest]:
            try:
                yield from messages
            except Exception as error:
                failures.append(error)

        try:
            return self._call(self._stub.StreamWeights, watched(), timeout_s)
        finally:
            if failures:
                raise failures[0]


def _mode(mode: Mode) -> pb.PauseMode.ValueType:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    return _MODES[mode]


def _named(weights: Tensors) -> list[tuple[str, Any]]:
    """Whole tensors, by the names that a checkpoint would give them."""
    named = []
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and hasattr(pair[-1], "is_meta")):
            raise TypeError("weights must be PyTorch tensors with names, as named_parameters() has")
        name, tensor = pair
        if hasattr(tensor, "full_tensor") or tensor.is_meta:
            raise ValueError(f"{name} is sharded or has no values: gather the whole tensor first")
        named.append((_WRAPPERS.sub("", name), tensor))
    if not named:
        raise ValueError("there are no tensors; an iterator of them can be used only once")
    return named


def _entry(name: str, tensor: Any) -> pb.Tensor:
    return pb.Tensor(name=name, dtype=dtype_name(name, tensor), shape=tensor.shape)


def _shared_entry(tensor: SharedTensor) -> pb.Tensor:
    place = pb.SharedMemory(handle=tensor.handle, offset=tensor.offset)
    return pb.Tensor(name=tensor.name, dtype=tensor.dtype, shape=tensor.shape, shared=place)


def _messages(
    first: pb.StreamWeightsRequest,
    manifest: list[pb.Tensor],
    named: list[tuple[str, Any]],
    room: int,
) -> Iterator[pb.StreamWeightsRequest]:
    message, size = first, first.ByteSize()
    for entry in manifest:
        if size + (more := entry.ByteSize() + _FRAMING_BYTES) > room:
            yield message
            message, size = pb.StreamWeightsRequest(), 0
        message.tensors.append(entry)
        size += more
    yield message
    for _, tensor in named:
        for piece in tensor.detach().reshape(-1).split(_PIECE_ELEMENTS):
            values = piece.cpu().contiguous()
            for at in range(0, values.nbytes, room):
                data = ctypes.string_at(values.data_ptr() + at, min(room, values.nbytes - at))
                yield pb.StreamWeightsRequest(data=data)
