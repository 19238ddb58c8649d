"""How many samples a bulk caller may have open: enough to fill each batch, and a short queue.

A long queue would gain nothing. It would run into the queue's timeout, and so would other callers.
"""

from collections import deque
from dataclasses import dataclass

from headrace.v1 import inference_pb2 as pb

# The queue is kept at what the servers finish in this time, but at no less than the second.
_QUEUE_S = 1.0
_LEAST_QUEUE = 2
# Only running them shows how many prompts the KV pool holds, so a batch starts at this and doubles.
_FIRST_BATCH = 32
# A replica has gone if it misses this many polls for each replica. A poll reaches one at random.
_MISSED_POLLS = 20


@dataclass(frozen=True, slots=True)
class _Sighting:
    poll: int
    load: pb.GetLoadResponse


class Pacer:
    """It has no I/O and no clock. All counts are of samples, since a call with `n` takes `n`."""

    def __init__(self) -> None:
        self._limit = 0
        self._capacity = 0  # the servers would refuse more
        self._polls = 0
        self._replicas: dict[str, _Sighting] = {}
        self._finished: deque[tuple[float, int]] = deque()

    def allows(self, open: int, samples: int = 1) -> bool:
        """One call may always be open, so other callers can slow us but never stop us."""
        if not open:
            return self._polls > 0
        return open < self._limit and open + samples <= self._capacity

    def finished(self, samples: int, now: float) -> None:
        self._finished.append((now, samples))

    def refused(self, open: int) -> None:
        """Nothing takes the refused call's place before the next poll."""
        self._limit = min(self._limit, open)

    def observe(self, load: pb.GetLoadResponse, open: int, now: float) -> None:
        loads = self._serving(load)
        while self._finished and self._finished[0][0] < now - _QUEUE_S:
            self._finished.popleft()
        queue = max(sum(samples for _, samples in self._finished), _LEAST_QUEUE * len(loads))
        queue = min(queue, sum(each.max_waiting // 2 for each in loads))
        # Calls that no load shows yet count as waiting, and so do other callers' that wait.
        waiting = sum(each.waiting for each in loads)
        running = min(open - waiting, sum(each.running for each in loads))
        self._limit = running + sum(map(_free_rows, loads)) + queue
        self._capacity = sum(each.max_running + each.max_waiting for each in loads)

    def _serving(self, newest: pb.GetLoadResponse) -> list[pb.GetLoadResponse]:
        self._polls += 1
        self._replicas[newest.replica_id] = _Sighting(self._polls, newest)
        oldest = self._polls - _MISSED_POLLS * len(self._replicas)
        self._replicas = {id: each for id, each in self._replicas.items() if each.poll > oldest}
        return [each.load for each in self._replicas.values() if not each.load.draining]


def _free_rows(load: pb.GetLoadResponse) -> int:
    if load.waiting:  # the step's budget or the KV pool is the limit, and not the rows
        return 0
    free = min(load.max_running - load.running, max(load.running, _FIRST_BATCH))
    if load.running and (usage := load.kv_cache_usage):
        return min(free, int(load.running * (1 - usage) / usage))
    return free
