"""The scheduler's end of its socket to the server. It never blocks, so the GPU never waits."""

import socket

from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import SchedulerMessage, ServerMessage

_READ_BYTES = 1 << 16
_FAREWELL_TIMEOUT_S = 1.0


class ServerGone(Exception):
    """The server closed its end, which is how it asks the scheduler to stop."""


class ServerLink:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._reader: FrameReader[ServerMessage] = FrameReader(ServerMessage)
        # Bounded by the output of the admitted requests: a server that does not read admits none.
        self._unsent = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def receive_all(self) -> list[ServerMessage]:
        messages: list[ServerMessage] = []
        try:
            while data := self._socket.recv(_READ_BYTES):
                messages += self._reader.feed(data)
        except BlockingIOError:
            return messages
        except ConnectionError:
            pass
        raise ServerGone

    def send(self, message: SchedulerMessage) -> None:
        self._unsent += frame(message)
        self.flush()

    def flush(self) -> None:
        """Writes what the socket has room for."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise ServerGone from None

    def send_last(self, message: SchedulerMessage) -> None:
        """Waits a moment for room, since there will be no later chance."""
        self._socket.settimeout(_FAREWELL_TIMEOUT_S)
        try:
            self._socket.sendall(self._unsent + frame(message))
        except (ConnectionError, TimeoutError):
            raise ServerGone from None
