"""The calls that a line takes, and its body, by the translation that its URL has over HTTP."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from headrace.batch.lines import BadLine, Line, read_request
from headrace.batch.remote import Remote, RemoteSamples
from headrace.client.feeder import Call, generation
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import Job, Run
from headrace.server.http.openai.chat import chat_job
from headrace.server.http.openai.completions import completion_job
from headrace.server.http.openai.embeddings import embedding_job
from headrace.server.http.responses.request import response_job
from headrace.server.requests.embedding import Vectors
from headrace.v1 import inference_pb2 as api


@dataclass(frozen=True, slots=True)
class Task:
    """A line that is being answered."""

    line: Line
    model: str
    calls: list[Call]
    write: Callable[[Sequence[Any]], tuple[bytes, api.Usage]]  # takes a response for each call
    outcomes: dict[int, Any] = field(default_factory=dict)  # of the calls that have ended


def task_of(line: Line, remote: Remote) -> Task:
    """Raises a BadLine or a Refusal."""
    request = read_request(line)
    if not (translate := _URLS.get(request.url)):
        raise BadLine("invalid_url", f"url must be {' or '.join(_URLS)}, not {request.url[:100]!r}")
    return translate(line, bytes(request.body), remote)


def _generating(translate: Callable[[bytes], Job], line: Line, body: bytes, remote: Remote) -> Task:
    if (job := translate(body)).stream:
        raise BadField("stream", "stream cannot be true in a batch")
    requests = [each.parse() for each in job.requests]
    model = remote.name_model(*requests)

    def write(responses: Sequence[api.GenerateResponse]) -> tuple[bytes, api.Usage]:
        samples = RemoteSamples(remote, requests, responses)
        writer = job.writer(Run(secrets.token_hex(12), model, samples, remote))
        return writer.whole(samples.response), samples.usage()

    return Task(line, model, [generation(remote.calls, each) for each in requests], write)


def _embedding(line: Line, body: bytes, remote: Remote) -> Task:
    encoded, body_of = embedding_job(body)
    model = remote.name_model(request := encoded.parse())

    def write(responses: Sequence[api.EmbedResponse]) -> tuple[bytes, api.Usage]:
        (response,) = responses
        rows = np.array([[*each.values] for each in response.embeddings], np.float32)
        vectors = Vectors(rows, response.usage, response.weights_version)
        return body_of(model, vectors), response.usage

    return Task(line, model, [Call(partial(remote.embed, request), len(request.inputs))], write)


_URLS: dict[str, Callable[[Line, bytes, Remote], Task]] = {
    "/v1/chat/completions": partial(_generating, chat_job),
    "/v1/completions": partial(_generating, completion_job),
    "/v1/responses": partial(_generating, response_job),
    "/v1/embeddings": _embedding,
}
