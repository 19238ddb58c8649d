"""vLLM's gRPC service over our own, so that gateways made for vLLM can front Headrace."""

import asyncio
import functools
import hashlib
import io
import json
import zipfile
from pathlib import Path
from weakref import WeakKeyDictionary

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headrace.server.refusal import Refusal, Status
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.lanes import Encoded
from headrace.server.rpc import vllm_messages
from headrace.server.rpc.calls import Call, Calls
from headrace.server.rpc.health import Health
from headrace.server.text.tokenizer_files import tidy_files
from headrace.v1 import inference_pb2 as api

_CHUNK_BYTES = 64 << 10


class VllmService:
    """gRPC answers UNIMPLEMENTED for the methods that are not here."""

    descriptor = vllm.DESCRIPTOR.services_by_name["VllmEngine"]
    generating: tuple[str, ...] = ("Generate",)

    def __init__(self, frontend: Frontend, health: Health, calls: Calls) -> None:
        self._frontend = frontend
        self._health = health
        self._calls = calls
        self._request_ids: WeakKeyDictionary[Call, str] = WeakKeyDictionary()

    async def Generate(self, request: Encoded[vllm.GenerateRequest], call: Call) -> None:
        parsed = request.parse()
        data = vllm_messages.our_request(parsed).SerializeToString()
        ours, stream = Encoded(api.GenerateRequest, data), parsed.stream
        self._request_ids[call] = parsed.request_id
        del parsed  # a request waits as bytes, which take less memory
        async with self._frontend.generating(ours, call, stream) as answers:
            ids: list[list[int]] = [[] for _ in answers.generations]
            unfinished = len(ids)
            while unfinished:
                taken = await answers.take()
                for response in (taken, *taken.other_samples):
                    generation = answers.generations[response.index]
                    ids[response.index] += response.token_ids
                    if stream:
                        await call.write(vllm_messages.chunk(response, generation))
                    if response.finish_reason:
                        unfinished -= 1
                        whole = vllm_messages.complete(response, generation, ids[response.index])
                        await call.write(whole, last=not unfinished)

    async def Abort(self, request: Encoded[vllm.AbortRequest], call: Call) -> vllm.AbortResponse:
        # Callers choose the ids, so an Abort must not reach the calls of other connections.
        peer, ids = call.context.peer(), set(request.parse().request_ids)
        own = [c for c in self._calls if c.generates and c.context.peer() == peer]
        # An Abort can overtake a large request, whose id is known only once all of it has come.
        for other in sorted(own, key=lambda each: not each.received.is_set()):
            await other.received.wait()
            if self._request_ids.get(other) in ids:
                other.interrupt(Refusal(Status.CANCELLED, "the caller has aborted it"))
        return vllm.AbortResponse()

    async def HealthCheck(self, request: object, call: Call) -> vllm.HealthCheckResponse:
        return vllm.HealthCheckResponse(healthy=self._health.serving)

    async def GetModelInfo(self, request: object, call: Call) -> vllm.GetModelInfoResponse:
        gate = self._frontend.gate
        return vllm.GetModelInfoResponse(
            # The gateway wants a path. Given one that it lacks, it calls GetTokenizer, and so has
            # our files and not a hub's newest.
            tokenizer_path="/nonexistent/call-GetTokenizer",
            served_model_name=self._frontend.settings.model_name,
            is_generation=True,
            max_context_length=gate.capacity.max_sequence_len,
            max_req_input_len=gate.capacity.max_sequence_len - 1,
            vocab_size=gate.capacity.vocab_size,
            architectures=[gate.capacity.architecture],
            eos_token_ids=sorted(gate.eos_ids),
            default_sampling_params_json=json.dumps(gate.defaults),
        )

    async def GetServerInfo(self, request: object, call: Call) -> vllm.GetServerInfoResponse:
        capacity, load = self._frontend.gate.capacity, self._frontend.load()
        return vllm.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=load.running + load.waiting,
            data_parallel_size=1,
            block_size=capacity.block_size,
            max_num_seqs=capacity.max_running,
        )

    async def GetLoads(self, request: object, call: Call) -> vllm.GetLoadsResponse:
        capacity, load = self._frontend.gate.capacity, self._frontend.load()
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

    async def GetTokenizer(self, request: object, call: Call) -> None:
        data = await asyncio.to_thread(_zip, self._frontend.gate.tokenizer.folder)
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = common.GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES])
            if start + _CHUNK_BYTES >= len(data):
                chunk.sha256 = hashlib.sha256(data).hexdigest()
            await call.write(chunk)


@functools.cache
def _zip(folder: Path) -> bytes:
    """The archive has no dates, so that all replicas give the same bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in tidy_files(folder):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
