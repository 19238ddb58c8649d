"""The methods of InferenceService."""

import asyncio
from functools import partial

from google.protobuf.message import Message

from headrace.server.requests import tokenizing
from headrace.server.requests.embedding import Vectors
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.lanes import Encoded
from headrace.server.rpc.calls import SERVICE, Call
from headrace.v1 import inference_pb2 as api
from headrace.wire.version import installed_version

_VERSION = installed_version()


class InferenceService:
    descriptor = SERVICE
    generating: tuple[str, ...] = ("Generate", "GenerateStream", "Score", "Embed")

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Generate(self, request: Encoded[api.GenerateRequest], call: Call) -> Message:
        async with self._frontend.generating(request, call, stream=False) as answers:
            return await answers.take()

    async def GenerateStream(self, request: Encoded[api.GenerateRequest], call: Call) -> None:
        async with self._frontend.generating(request, call, stream=True) as answers:
            while not answers.ended:
                response = await answers.take()
                await call.write(response, last=answers.ended)

    async def Score(self, request: Encoded[api.ScoreRequest], call: Call) -> Message:
        return await self._frontend.score(request, call)

    async def Embed(self, request: Encoded[api.EmbedRequest], call: Call) -> Message:
        return await asyncio.to_thread(_embeddings, await self._frontend.embed(request, call))

    async def Tokenize(self, request: Encoded[api.TokenizeRequest], call: Call) -> Message:
        work = partial(tokenizing.tokenize, self._frontend.gate)
        return await self._frontend.lanes.run(work, request)

    async def Detokenize(self, request: Encoded[api.DetokenizeRequest], call: Call) -> Message:
        work = partial(tokenizing.detokenize, self._frontend.gate)
        return await self._frontend.lanes.run(work, request)

    async def GetModelInfo(self, request: Encoded[api.GetModelInfoRequest], call: Call) -> Message:
        self._frontend.gate.check_model(request.parse().model)
        return _describe(self._frontend)

    async def GetLoad(self, request: object, call: Call) -> Message:
        return self._frontend.load()


def _embeddings(vectors: Vectors) -> api.EmbedResponse:
    response = api.EmbedResponse(usage=vectors.usage, weights_version=vectors.weights_version)
    for vector in vectors.rows:
        response.embeddings.add(values=vector.tolist())
    return response


def _describe(frontend: Frontend) -> api.GetModelInfoResponse:
    gate, capacity = frontend.gate, frontend.gate.capacity
    return api.GetModelInfoResponse(
        model=frontend.settings.model_name,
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
        version=_VERSION,
        quantization=capacity.quantization,
        kv_cache_dtype=capacity.kv_cache_dtype,
        tool_format=gate.tool_format,
        embedding_dimensions=frontend.embedder.dimensions,
        embeds_only=not capacity.has_head,
        adapters=gate.adapters.names,
    )
