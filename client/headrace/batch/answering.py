"""Takes each line to the server and back, by the translation that its URL has over HTTP."""

import secrets
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field

import grpc

from headrace.batch import lines
from headrace.batch.lines import BadLine, BatchError, Line, Result
from headrace.batch.remote import Remote, RemoteSamples, refusal_of
from headrace.client.errors import HeadraceError
from headrace.client.feeder import POLL_S, Feeder, Outcome
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import Job, Run, Writer
from headrace.server.http.openai.chat import chat_job
from headrace.server.http.openai.completions import completion_job
from headrace.server.http.responses.request import response_job
from headrace.server.refusal import Refusal
from headrace.v1 import inference_pb2 as api

_JOBS: dict[str, Callable[[bytes], Job]] = {
    "/v1/chat/completions": chat_job,
    "/v1/completions": completion_job,
    "/v1/responses": response_job,
}


@dataclass(frozen=True, slots=True)
class _Open:
    """A line that is being answered. It has a request for each of its prompts."""

    line: Line
    writer: Callable[[Run], Writer]
    requests: list[api.GenerateRequest]
    outcomes: dict[int, Outcome] = field(default_factory=dict)


def answer(backlog: Iterable[Line], remote: Remote) -> Generator[Result | None, None, None]:
    """Yields each line's result as soon as it has one, and None now and then while it waits."""
    woken, unread = threading.Event(), iter(backlog)
    feeder: Feeder[tuple[_Open, int]] = Feeder(remote.calls, remote.retrying, woken.set)
    line = next(unread, None)
    try:
        while line or not feeder.is_idle:
            woken.clear()
            if ended := feeder.advance():
                (open, index), outcome = ended
                _check_model(open.requests[index], outcome, remote)
                open.outcomes[index] = outcome
                if len(open.outcomes) == len(open.requests):
                    yield _conclude(open, remote)
            if line and feeder.has_room:
                if failure := _submit(line, feeder, remote):
                    yield failure
                line = next(unread, None)
            elif not ended:
                woken.wait(POLL_S)
                yield None
    finally:
        feeder.cancel()


def _submit(line: Line, feeder: Feeder[tuple[_Open, int]], remote: Remote) -> Result | None:
    try:
        job = _translate(line)
    except BadLine as fault:
        return lines.rejected(line, fault)
    except Refusal as refusal:
        return lines.refused(line, refusal)
    open = _Open(line, job.writer, [each.parse() for each in job.requests])
    for index, request in enumerate(open.requests):
        # Or a server that came back with another model would answer under this one's name.
        request.model = request.model or remote.info.model
        feeder.submit((open, index), request)
    return None


def _translate(line: Line) -> Job:
    request = lines.read_request(line)
    if not (translate := _JOBS.get(request.url)):
        raise BadLine("invalid_url", f"url must be {' or '.join(_JOBS)}, not {request.url[:100]!r}")
    job = translate(bytes(request.body))
    if job.stream:
        raise BadField("stream", "stream cannot be true in a batch")
    return job


def _check_model(request: api.GenerateRequest, outcome: Outcome, remote: Remote) -> None:
    is_missing = isinstance(outcome, HeadraceError) and outcome.code is grpc.StatusCode.NOT_FOUND
    if is_missing and request.model == remote.info.model:
        raise BatchError(f"the server no longer has the model {request.model!r}")


def _conclude(open: _Open, remote: Remote) -> Result:
    responses = []
    for _, outcome in sorted(open.outcomes.items()):
        if isinstance(outcome, HeadraceError):
            return lines.refused(open.line, refusal_of(outcome))
        responses.append(outcome)
    try:
        samples = RemoteSamples(remote, open.requests, responses)
        writer = open.writer(Run(secrets.token_hex(12), open.requests[0].model, samples, remote))
        body = writer.whole(samples.response)
    except Refusal as refusal:
        return lines.refused(open.line, refusal)
    return lines.answered(open.line, body, samples.usage().output_tokens)
