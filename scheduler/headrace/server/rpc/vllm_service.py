"""vLLM's gRPC service over our own, so that gateways made for vLLM can front Headrace."""

import asyncio
import hashlib
import io
import json
import zipfile
from pathlib import Path

from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headrace.server.refusal import Refusal
from headrace.server.requests.generation import Generation
from headrace.server.rpc import vllm_messages
from headrace.server.rpc.calls import Call, Calls
from headrace.server.rpc.dispatcher import Method
from headrace.server.rpc.health import Health
from headrace.server.rpc.parsing import Encoded
from headrace.server.rpc.service import MAX_TOKENS_IN_RESPONSE, Service
from headrace.server.settings import ServerSettings
from headrace.server.text.tokenizer import tidy_files
from headrace.v1 import inference_pb2 as api

SERVICE = vllm.DESCRIPTOR.services_by_name["VllmEngine"]

_CHUNK_BYTES = 64 << 10


class VllmService:
    """gRPC answers UNIMPLEMENTED for the methods that are not here."""

    def __init__(
        self, settings: ServerSettings, service: Service, health: Health, calls: Calls
    ) -> None:
        self.methods: dict[str, Method] = {
            "Generate": self._generate,
            "Abort": self._abort,
            "HealthCheck": self._health_check,
            "GetModelInfo": self._get_model_info,
            "GetServerInfo": self._get_server_info,
            "GetLoads": self._get_loads,
            "GetTokenizer": self._get_tokenizer,
        }
        self._settings = settings
        self._service = service
        self._health = health
        self._calls = calls
        self._request_ids: dict[Call, str] = {}
        self._tokenizer_zip: bytes | None = None

    async def _generate(self, request: Encoded[vllm.GenerateRequest], call: Call) -> None:
        ours, self._request_ids[call], stream = self._translate(request.parse())
        try:
            async with self._service.generating(ours, call, stream) as generation:
                await self._answer(generation, stream, call)
        finally:
            del self._request_ids[call]

    def _translate(
        self, request: vllm.GenerateRequest
    ) -> tuple[Encoded[api.GenerateRequest], str, bool]:
        """All that is needed of a request, so that it does not wait in its parsed form."""
        data = vllm_messages.our_request(request).SerializeToString()
        self._check_stops(request.sampling_params)
        return Encoded(api.GenerateRequest, data), request.request_id, request.stream

    async def _answer(self, generation: Generation, stream: bool, call: Call) -> None:
        most = MAX_TOKENS_IN_RESPONSE if stream else generation.request.max_tokens
        ids: list[int] = []
        while True:
            response = await generation.take(most)
            ids += response.token_ids
            if stream:
                await call.write(vllm_messages.chunk(response, generation).SerializeToString())
            if response.finish_reason:
                last = vllm_messages.complete(response, generation, ids)
                return await call.write(last.SerializeToString(), last=True)

    def _check_stops(self, params: vllm.SamplingParams) -> None:
        """Our stop strings are sought in text without special tokens."""
        if params.skip_special_tokens:
            return
        tokenizer, settings = self._service.gate.tokenizer, self._settings
        for stop in params.stop[: settings.max_stop_strings]:
            ids = tokenizer.encode(stop[: settings.max_stop_bytes], add_special_tokens=False)
            if tokenizer.decode(ids) != tokenizer.decode(ids, skip_special_tokens=False):
                raise vllm_messages.unimplemented("special tokens in stop: use stop_token_ids")

    async def _abort(self, request: Encoded[vllm.AbortRequest], call: Call) -> vllm.AbortResponse:
        # Callers choose the ids, so theirs must not reach the calls of other connections.
        peer, ids = call.context.peer(), set(request.parse().request_ids)
        own = [c for c in self._calls if c.method == "Generate" and c.context.peer() == peer]
        # An Abort can overtake a large request, whose id is known only once all of it has come.
        for other in sorted(own, key=lambda each: not each.received.is_set()):
            await other.received.wait()
            if self._request_ids.get(other) in ids:
                other.interrupt(Refusal(StatusCode.CANCELLED, "the caller has aborted it"))
        return vllm.AbortResponse()

    async def _health_check(self, request: object, call: Call) -> vllm.HealthCheckResponse:
        return vllm.HealthCheckResponse(healthy=self._health.serving)

    async def _get_model_info(self, request: object, call: Call) -> vllm.GetModelInfoResponse:
        gate = self._service.gate
        return vllm.GetModelInfoResponse(
            # The gateway wants a path. Given one that it lacks, it calls GetTokenizer, and so has
            # our files and not a hub's newest.
            tokenizer_path="/nonexistent/call-GetTokenizer",
            served_model_name=self._settings.model_name,
            is_generation=True,
            max_context_length=gate.capacity.max_sequence_len,
            max_req_input_len=gate.capacity.max_sequence_len - 1,
            vocab_size=gate.capacity.vocab_size,
            architectures=[gate.capacity.architecture],
            eos_token_ids=sorted(gate.eos_ids),
            default_sampling_params_json=json.dumps(gate.defaults),
        )

    async def _get_server_info(self, request: object, call: Call) -> vllm.GetServerInfoResponse:
        capacity, load = self._service.gate.capacity, self._service.load()
        return vllm.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=load.running + load.waiting,
            data_parallel_size=1,
            block_size=capacity.block_size,
            max_num_seqs=capacity.max_running,
        )

    async def _get_loads(self, request: object, call: Call) -> vllm.GetLoadsResponse:
        capacity, load = self._service.gate.capacity, self._service.load()
        pool_tokens = capacity.kv_blocks * capacity.block_size
        ours = vllm.SchedulerLoad(
            num_running_reqs=load.running,
            num_waiting_reqs=load.waiting,
            num_total_reqs=load.running + load.waiting,
            num_used_tokens=round(load.kv_cache_usage * pool_tokens),
            max_total_num_tokens=pool_tokens,
            token_usage=load.kv_cache_usage,
            max_running_requests=load.max_running,
        )
        return vllm.GetLoadsResponse(dp_rank_count=1, loads=[ours])

    async def _get_tokenizer(self, request: object, call: Call) -> None:
        folder = self._service.gate.tokenizer.folder
        data = self._tokenizer_zip = self._tokenizer_zip or await asyncio.to_thread(_zip, folder)
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = common.GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES])
            if start + _CHUNK_BYTES >= len(data):
                chunk.sha256 = hashlib.sha256(data).hexdigest()
            await call.write(chunk.SerializeToString())


def _zip(folder: Path) -> bytes:
    """Without dates, so that all replicas give the same bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in tidy_files(folder):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
