"""Takes each HTTP call to its API, runs it, and sends its answer or its error."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

from aiohttp import web

from headrace.server.calls.call import OpenCalls
from headrace.server.calls.supervisor import Supervisor
from headrace.server.http import tokenizing
from headrace.server.http.anthropic import errors as anthropic_errors
from headrace.server.http.anthropic.request import count_tokens, message_job
from headrace.server.http.calls import HttpCall
from headrace.server.http.errors import HttpRefusal, code_of, headers_of
from headrace.server.http.jobs import Job, Run, encode
from headrace.server.http.openai import errors as openai_errors
from headrace.server.http.openai.chat import chat_job
from headrace.server.http.openai.completions import completion_job
from headrace.server.http.openai.embeddings import embedding_job
from headrace.server.http.openai.models import describe_model, list_models
from headrace.server.http.responses.request import response_job
from headrace.server.http.uploads import Uploads
from headrace.server.refusal import Refusal, unavailable
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.gate import Gate

Read = TypeVar("Read")

_GENERATING: dict[str, Callable[[bytes], Job]] = {
    "/v1/chat/completions": chat_job,
    "/v1/completions": completion_job,
    "/v1/responses": response_job,
    "/v1/messages": message_job,
}
_TOKENIZING: dict[str, Callable[[Gate, bytes], dict[str, Any]]] = {
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokenizing.tokenize,
    "/detokenize": tokenizing.detokenize,
}
_HEALTH, _MODELS, _MODEL = "/health", "/v1/models", "/v1/models/{model}"
_EMBEDDINGS = "/v1/embeddings"
_METHODS = {
    **dict.fromkeys([*_GENERATING, _EMBEDDINGS, *_TOKENIZING], ("POST",)),
    **dict.fromkeys([_HEALTH, _MODELS, _MODEL], ("GET", "HEAD")),
}
# Translating a body of this size takes less time than handing it to a thread.
_SMALL_BYTES = 8 << 10


class Dispatcher:
    def __init__(self, frontend: Frontend, supervisor: Supervisor) -> None:
        settings = frontend.settings
        self.calls: OpenCalls[HttpCall] = OpenCalls(settings.write_timeout_s)
        self._frontend = frontend
        self._supervisor = supervisor
        self._uploads = Uploads(settings.max_request_bytes, settings.write_timeout_s)
        self._slow_writing = ThreadPoolExecutor(1, "write")

    async def handle(
        self, request: web.BaseRequest, is_last: Callable[[], bool]
    ) -> web.StreamResponse:
        route = _MODEL if request.path.startswith(f"{_MODELS}/") else request.path
        route = route if route in _METHODS else "unknown"
        generates = (route in _GENERATING or route == _EMBEDDINGS) and request.method == "POST"
        call, body = HttpCall(self.calls, request, route, generates, is_last), b""
        with self._supervisor.watching(call):
            self._check(call)
            if route == _EMBEDDINGS:
                body = await self._embed(call)
            else:
                body = await (self._generate(call) if generates else self._answer(call))
        with contextlib.suppress(ConnectionError):
            if call.response.prepared:
                await call.end_stream()
            elif refusal := call.refusal:
                await call.reply(code_of(refusal), _error_body(call, refusal), headers_of(refusal))
            else:
                await call.reply(HTTPStatus.OK, body, {})
        return call.response

    def _check(self, call: HttpCall) -> None:
        if call.method != _HEALTH:
            key = f"Bearer {call.headers.get('x-api-key', '')}"
            self._supervisor.authenticate(call.headers.get("authorization", ""), key)
        if not (methods := _METHODS.get(call.method)):
            reason = f"this server has {', '.join(_METHODS)}, but not"
            raise HttpRefusal(HTTPStatus.NOT_FOUND, reason, quote=call.request.path)
        if call.request.method not in methods:
            reason = f"{call.method} takes {' or '.join(methods)}"
            raise HttpRefusal(HTTPStatus.METHOD_NOT_ALLOWED, reason, allow=", ".join(methods))

    async def _answer(self, call: HttpCall) -> bytes:
        """For the routes that need no engine."""
        frontend, route = self._frontend, call.method
        gate, name = frontend.gate, frontend.settings.model_name
        if work := _TOKENIZING.get(route):
            data = await self._uploads.read(call.request, frontend.lanes)
            return await frontend.lanes.call(lambda: encode(work(gate, data)), len(data))
        if route == _MODELS:
            return encode(list_models(gate, name))
        if route == _MODEL:
            gate.check_model(asked := call.request.path.removeprefix(f"{_MODELS}/"))
            return encode(describe_model(gate, asked or name))
        if not frontend.ledger.metrics.is_ready():
            raise unavailable(
                f"the server is {'shutting down' if frontend.draining else 'not ready'}"
            )
        return b"{}"

    async def _generate(self, call: HttpCall) -> bytes:
        """Returns the body, unless it has streamed the answer."""
        frontend, in_thread = self._frontend, asyncio.get_running_loop().run_in_executor
        tokenizer = frontend.gate.tokenizer
        job = await self._read(call, _GENERATING[call.method])
        async with frontend.generating_all(job.requests, call, job.stream) as answers:
            model = answers.generations[0].request.model or frontend.settings.model_name
            writer = job.writer(Run(call.key, model, answers, tokenizer))
            call.failure_events = writer.failure
            spell = writer.events if job.stream else writer.whole
            while not answers.ended:
                response = await answers.take()
                if writer.is_slow(response):
                    data = await in_thread(self._slow_writing, spell, response)
                else:
                    data = spell(response)
                if not job.stream:
                    return data
                if data:
                    await call.write(data)
        return b""

    async def _embed(self, call: HttpCall) -> bytes:
        frontend, in_thread = self._frontend, asyncio.get_running_loop().run_in_executor
        frontend.check_open()
        request, write = await self._read(call, embedding_job)
        vectors = await frontend.embed(request, call)
        return await in_thread(self._slow_writing, write, frontend.settings.model_name, vectors)

    async def _read(self, call: HttpCall, translate: Callable[[bytes], Read]) -> Read:
        lanes = self._frontend.lanes
        data = await self._uploads.read(call.request, lanes)
        call.arrived_at = time.monotonic()
        if len(data) <= _SMALL_BYTES:
            return translate(data)
        return await lanes.call(lambda: translate(data), len(data))


def _error_body(call: HttpCall, refusal: Refusal) -> bytes:
    if call.request.path.startswith("/v1/messages") or "anthropic-version" in call.headers:
        return encode(anthropic_errors.error_body(refusal) | {"request_id": call.key})
    return encode(openai_errors.error_body(refusal))
