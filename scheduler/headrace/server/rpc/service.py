"""The methods of InferenceService."""

import contextlib
import importlib.metadata
from collections.abc import AsyncIterator, Mapping

from grpc import StatusCode

from headrace.server.refusal import Refusal, unavailable
from headrace.server.requests.engine import Engine
from headrace.server.requests.gate import MAX_LABEL_BYTES, Gate
from headrace.server.requests.generation import FINISH_REASONS, Generation
from headrace.server.requests.lanes import Lanes
from headrace.server.rpc import orca
from headrace.server.rpc.calls import Call
from headrace.server.rpc.dispatcher import Method
from headrace.server.rpc.parsing import Encoded
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.v1 import inference_pb2 as api

# Keeps a slow reader's backlog, logprobs included, below gRPC's usual 4 MiB for a message.
MAX_TOKENS_IN_RESPONSE = 1024
_LOGGED_PROMPT_CHARS = 2048


class Service:
    """Answers UNAVAILABLE until it is opened."""

    def __init__(self, settings: ServerSettings, engine: Engine, metrics: Metrics) -> None:
        self.draining = False
        self.methods: dict[str, Method] = {
            "Generate": self._generate,
            "GenerateStream": self._generate_stream,
            "Tokenize": self._tokenize,
            "Detokenize": self._detokenize,
            "GetModelInfo": self._get_model_info,
            "GetLoad": self._get_load,
        }
        self._settings = settings
        self._engine = engine
        self._metrics = metrics
        self._load_reporter = orca.LoadReporter()
        self._opened_gate: Gate | None = None

    def open(self, gate: Gate) -> None:
        most_requests = gate.capacity.max_running + self._settings.max_waiting
        self._lanes = Lanes(most_requests, self._settings.queue_timeout_s)
        self._model_info = _describe(gate, self._settings.model_name)
        self._opened_gate = gate

    def count(self, call: Call, code: StatusCode, line: Mapping[str, str | float]) -> None:
        """Counts each Generate call once, as a success or as a failure."""
        if call.method.startswith("Generate"):
            if code is StatusCode.OK:
                self._metrics.successes[str(line["finish_reason"])].inc()
            else:
                self._metrics.failures[code.name].inc()

    @property
    def gate(self) -> Gate:
        if self._opened_gate is None:
            raise unavailable("the model is loading")
        return self._opened_gate

    async def _generate(
        self, request: Encoded[api.GenerateRequest], call: Call
    ) -> api.GenerateResponse:
        async with self.generating(request, call, stream=False) as generation:
            return await generation.take(generation.request.max_tokens)

    async def _generate_stream(self, request: Encoded[api.GenerateRequest], call: Call) -> None:
        async with self.generating(request, call, stream=True) as generation:
            while True:
                response = await generation.take(MAX_TOKENS_IN_RESPONSE)
                await call.write(response.SerializeToString(), last=bool(response.finish_reason))
                if response.finish_reason:
                    return

    @contextlib.asynccontextmanager
    async def generating(
        self, request: Encoded[api.GenerateRequest], call: Call, stream: bool
    ) -> AsyncIterator[Generation]:
        """Admits a request and runs it. However the block is left, the engine lets go of it."""
        parsed = request.parse()
        if parsed.request_id:
            call.fields["request_id"] = parsed.request_id[:MAX_LABEL_BYTES]
        if self._settings.log_prompts:
            call.fields["prompt"] = _prompt_for_log(parsed)
        gate = self.gate
        try:
            self._engine.check_room()
            admitted = gate.admit(parsed) if parsed.HasField("token_ids") else None
            del parsed  # only the bytes wait
            admitted = admitted or await self._lanes.run(gate.admit, request)
            if call.expires_within(0):
                raise Refusal(StatusCode.DEADLINE_EXCEEDED, "the deadline passed before the start")
            generation = Generation(call.id, admitted, gate.tokenizer, call.arrived_at, stream)
            self._engine.submit(generation)
            try:
                yield generation
            finally:
                self._engine.release(generation)
                self._summarize(generation, call)
        finally:
            load = self.load()
            report = self._load_reporter.report(
                load.running, load.waiting, load.max_running, load.kv_cache_usage
            )
            call.trailers.append((orca.TRAILER, report))

    def _summarize(self, generation: Generation, call: Call) -> None:
        fields, arrived_at = call.fields, generation.arrived_at
        fields["prompt_tokens"] = generation.request.prompt_tokens
        fields["cached_tokens"] = generation.cached_tokens
        fields["output_tokens"] = generation.output_tokens
        if generation.started_at is not None:
            fields["queue_s"] = round(generation.started_at - arrived_at, 6)
        if generation.output_tokens:
            fields["first_token_s"] = round(generation.first_token_at - arrived_at, 6)
        if generation.finish_reason:
            fields["finish_reason"] = FINISH_REASONS[generation.finish_reason]
            self._metrics.request_time.observe(generation.last_token_at - arrived_at)
            self._metrics.prompt_size.observe(generation.request.prompt_tokens)
            self._metrics.answer_size.observe(generation.output_tokens)

    async def _tokenize(
        self, request: Encoded[api.TokenizeRequest], call: Call
    ) -> api.TokenizeResponse:
        gate = self.gate
        return await self._lanes.run(gate.tokenize, request)

    async def _detokenize(
        self, request: Encoded[api.DetokenizeRequest], call: Call
    ) -> api.DetokenizeResponse:
        gate = self.gate
        return await self._lanes.run(gate.detokenize, request)

    async def _get_model_info(
        self, request: Encoded[api.GetModelInfoRequest], call: Call
    ) -> api.GetModelInfoResponse:
        self.gate.check_model(request.parse().model)
        return self._model_info

    async def _get_load(
        self, request: Encoded[api.GetLoadRequest], call: Call
    ) -> api.GetLoadResponse:
        return self.load()

    def load(self) -> api.GetLoadResponse:
        capacity, load = self.gate.capacity, self._engine.load
        return api.GetLoadResponse(
            running=load.running,
            waiting=load.waiting,
            kv_cache_usage=load.held_blocks / capacity.kv_blocks,
            max_running=capacity.max_running,
            max_waiting=self._settings.max_waiting,
            draining=self.draining,
        )


def _describe(gate: Gate, name: str) -> api.GetModelInfoResponse:
    capacity = gate.capacity
    try:
        version = importlib.metadata.version("headrace")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return api.GetModelInfoResponse(
        model=name,
        architecture=capacity.architecture,
        dtype=capacity.dtype,
        device=capacity.device,
        vocab_size=capacity.vocab_size,
        max_model_len=capacity.max_model_len,
        max_sequence_len=capacity.max_sequence_len,
        max_running=capacity.max_running,
        max_batch_tokens=capacity.max_batch_tokens,
        block_size=capacity.block_size,
        kv_blocks=capacity.kv_blocks,
        max_logprobs=gate.max_logprobs,
        has_chat_template=gate.tokenizer.chat is not None,
        eos_token_ids=sorted(gate.eos_ids),
        default_sampling=api.Sampling(**gate.defaults),
        version=version,
        quantization=capacity.quantization,
        kv_cache_dtype=capacity.kv_cache_dtype,
    )


def _prompt_for_log(request: api.GenerateRequest) -> str:
    most = _LOGGED_PROMPT_CHARS
    turns = (f"{turn.role}: {turn.content[:most]}" for turn in request.chat.messages[:most])
    ids = map(str, request.token_ids.ids[:most])
    return (request.text or "\n".join(turns) or " ".join(ids))[:most]
