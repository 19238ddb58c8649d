"""The scheduler's channels to the workers. All ranks get each plan, and the first answers it."""

from contextlib import suppress

from headrace.wire.channel import Channel, ChannelEnd
from headrace.wire.plan import Fatal, WorkerMessage, WorkerOrder

WorkerChannel = Channel[WorkerOrder, WorkerMessage]


class WorkerFailed(Exception):
    """A worker gave up, died or is stuck. The argument says which, in one line."""


class Workers:
    def __init__(self, ends: list[ChannelEnd]) -> None:
        self._channels: list[WorkerChannel] = [Channel(end, WorkerMessage) for end in ends]
        self.descriptors = [channel.fileno() for channel in self._channels]

    def send(self, order: WorkerOrder) -> None:
        for channel in self._channels:
            try:
                channel.send(order)
            except EOFError:
                raise WorkerFailed(_last_words(channel)) from None

    def receive(self, readable: set[int]) -> dict[int, WorkerMessage]:
        """One message from each rank whose descriptor is readable, by that descriptor."""
        return {fd: _receive(each) for each in self._channels if (fd := each.fileno()) in readable}


def _receive(channel: WorkerChannel) -> WorkerMessage:
    try:
        message = channel.receive()
    except EOFError:
        raise WorkerFailed(_last_words(channel)) from None
    if isinstance(message, Fatal):
        raise WorkerFailed(message.reason)
    return message


def _last_words(channel: WorkerChannel) -> str:
    """A worker that exits with a plan unread resets the socket ahead of its own last message."""
    for _ in range(2):  # the reset, if a send met the end first, and then what lies behind it
        with suppress(EOFError):
            while not isinstance(message := channel.receive(), Fatal):
                pass
            return message.reason
    return "the worker ended unexpectedly"
