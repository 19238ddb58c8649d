"""The scheduler's link to the worker: messages in shared memory, with a socket as doorbell.

The memory is an anonymous file, so nothing outlives the processes. The socket wakes the reader
without spinning, and reads end-of-file as soon as the peer dies.
"""

import mmap
import os
import socket
import struct
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import msgpack

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# At most two plans are unanswered, so two buffers suffice: each is read before its reuse.
_BUFFERS = 2
_PULSE_BYTES = 4096  # a third buffer, behind those
# This is far above the largest plan or vocabulary. Pages that are never written take no memory.
_BUFFER_BYTES = 256 << 20
_DOORBELL = struct.Struct("II")  # offset, length


class ChannelEnd(NamedTuple):
    """The descriptors that a child process inherits."""

    doorbell_fd: int
    outbox_fd: int
    inbox_fd: int


def create_channel() -> tuple[ChannelEnd, ChannelEnd]:
    """Two ends that own their descriptors: close an end's once its process has inherited them."""
    left, right = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    forth, back = os.memfd_create("headrace"), os.memfd_create("headrace")
    for box in (forth, back):
        os.ftruncate(box, _BUFFERS * _BUFFER_BYTES + _PULSE_BYTES)
    return (
        ChannelEnd(left.detach(), forth, back),
        ChannelEnd(right.detach(), os.dup(back), os.dup(forth)),
    )


class Channel(Generic[Sent, Received]):
    """One end. `send` and `receive` raise EOFError once the peer is gone."""

    def __init__(self, end: ChannelEnd, received_type: Any) -> None:
        self._doorbell = socket.socket(fileno=end.doorbell_fd)
        self._outbox = mmap.mmap(end.outbox_fd, 0)
        self._inbox = memoryview(mmap.mmap(end.inbox_fd, 0, prot=mmap.PROT_READ))
        os.close(end.outbox_fd)
        os.close(end.inbox_fd)
        self._encoder = msgpack.Encoder()
        self._decoder: msgpack.Decoder[Received] = msgpack.Decoder(received_type)
        self._sent = 0

    def fileno(self) -> int:
        """Readable when a message waits or the peer has died."""
        return self._doorbell.fileno()

    def send(self, message: Sent) -> None:
        self._put(message, self._sent % _BUFFERS * _BUFFER_BYTES)
        self._sent += 1

    def pulse(self, message: Sent) -> None:
        """Sends a small message that is always the same, so that any number may lie unread."""
        self._put(message, _BUFFERS * _BUFFER_BYTES)

    def receive(self) -> Received:
        try:
            ring = self._doorbell.recv(_DOORBELL.size)
        except ConnectionError:
            raise EOFError from None
        if not ring:
            raise EOFError
        offset, length = _DOORBELL.unpack(ring)
        return self._decoder.decode(self._inbox[offset : offset + length])

    def close(self) -> None:
        self._doorbell.close()

    def _put(self, message: Sent, offset: int) -> None:
        data = self._encoder.encode(message)
        assert len(data) <= _BUFFER_BYTES, "a message outgrew its buffer"
        self._outbox[offset : offset + len(data)] = data
        try:
            self._doorbell.send(_DOORBELL.pack(offset, len(data)))
        except ConnectionError:
            raise EOFError from None
