"""Commands: what the engine does between plans.

The scheduler takes them in order. For each it stops planning, waits for the plans in flight,
carries it out or passes it to every rank, and answers the server with one `Outcome`.
"""

from msgspec import Struct

from headrace.wire.adapters import FillAdapter
from headrace.wire.weights import WeightsCommand


class Pause(Struct, tag=True, array_like=True):
    """No plan is made until `Resume`. Requests keep their rows and their blocks."""


class Resume(Struct, tag=True, array_like=True):
    pass


class ClearCache(Struct, tag=True, array_like=True):
    """Forgets all KV and all states. Running requests keep their tokens, and are recomputed."""


class Probe(Struct, tag=True, array_like=True):
    """Does nothing. In a pause no step shows that the processes still answer, so this does."""


class Working(Struct, tag=True, array_like=True):
    """A rank's heartbeat during a command. The scheduler passes it on."""


class Obeyed(Struct, tag=True, array_like=True):
    """One rank's answer to a command."""

    refusal: str = ""  # the cause, if it was not done
    spoiled: bool = False  # it was refused after some of the weights were overwritten
    no_room: bool = False  # it was refused for lack of memory


class Outcome(Struct, tag=True, array_like=True):
    ranks: list[Obeyed] = []  # empty for a command that only the scheduler carries out


WorkerCommand = Probe | WeightsCommand | FillAdapter
Command = Pause | Resume | ClearCache | WorkerCommand
