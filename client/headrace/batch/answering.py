"""Takes each line to the server and back."""

import threading
from collections.abc import Generator, Iterable

import grpc

from headrace.batch import lines
from headrace.batch.lines import BadLine, BatchError, Line, Result
from headrace.batch.remote import Remote, refusal_of
from headrace.batch.tasks import Task, task_of
from headrace.client.errors import HeadraceError
from headrace.client.feeder import POLL_S, Feeder
from headrace.server.refusal import Refusal


def answer(backlog: Iterable[Line], remote: Remote) -> Generator[Result | None, None, None]:
    """Yields each line's result as soon as it has one, and None now and then while it waits."""
    woken, unread = threading.Event(), iter(backlog)
    feeder: Feeder[tuple[Task, int]] = Feeder(remote.calls.load, remote.retrying, woken.set)
    line = next(unread, None)
    try:
        while line or not feeder.is_idle:
            woken.clear()
            if ended := feeder.advance():
                (task, index), outcome = ended
                task.outcomes[index] = outcome
                if len(task.outcomes) == len(task.calls):
                    yield _conclude(task, remote)
            if line and feeder.has_room:
                yield _submit(line, feeder, remote)
                line = next(unread, None)
            elif not ended:
                woken.wait(POLL_S)
                yield None
    finally:
        feeder.cancel()


def _submit(line: Line, feeder: Feeder[tuple[Task, int]], remote: Remote) -> Result | None:
    try:
        task = task_of(line, remote)
    except BadLine as fault:
        return lines.rejected(line, fault)
    except Refusal as refusal:
        return lines.refused(line, refusal)
    for index, call in enumerate(task.calls):
        feeder.submit((task, index), call)
    return None


def _conclude(task: Task, remote: Remote) -> Result:
    outcomes = [task.outcomes[index] for index in range(len(task.calls))]
    if error := next((each for each in outcomes if isinstance(each, HeadraceError)), None):
        # As after a restart, which forgets the adapters that were loaded while serving.
        if error.code is grpc.StatusCode.NOT_FOUND and task.model in remote.models:
            raise BatchError(f"the server no longer has the model {task.model!r}")
        return lines.refused(task.line, refusal_of(error))
    remote.models.add(task.model)
    try:
        body, usage = task.write(outcomes)
    except Refusal as refusal:
        return lines.refused(task.line, refusal)
    return lines.answered(task.line, body, usage)
