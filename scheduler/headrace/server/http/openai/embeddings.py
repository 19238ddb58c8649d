"""/v1/embeddings."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

from msgspec import Raw

from headrace.server.http.bodies import Body, Int32, parse_body
from headrace.server.http.jobs import encode, weights_field
from headrace.server.http.openai.completions import parse_prompts, set_prompt
from headrace.server.requests.embedding import Vectors
from headrace.server.requests.lanes import Encoded
from headrace.v1 import inference_pb2 as api


class EmbeddingRequest(Body, kw_only=True):
    harmless = frozenset({"user"})
    fixed: ClassVar[dict[str, Any]] = {"add_special_tokens": True}
    holds_ids = True

    input: Raw
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Int32 | None = None
    priority: Int32 | None = None
    cache_salt: str = ""
    request_id: str = ""


def embedding_job(data: bytes) -> tuple[Encoded[api.EmbedRequest], Callable[[str, Vectors], bytes]]:
    """The request, and what makes a body of the model's name and the vectors."""
    body = parse_body(data, EmbeddingRequest)
    request = api.EmbedRequest(
        model=body.model,
        dimensions=body.dimensions,
        priority=body.priority,
        cache_salt=body.cache_salt,
        request_id=body.request_id,
    )
    for prompt in parse_prompts(body.input, "input"):
        set_prompt(request.inputs.add(), prompt)
    write = partial(_body, body.encoding_format == "base64", body.model)
    return Encoded(api.EmbedRequest, request.SerializeToString()), write


def _body(as_base64: bool, asked: str, served: str, vectors: Vectors) -> bytes:
    """Each vector is encoded by itself, since all at once would hold the interpreter lock."""
    data = []
    for index, row in enumerate(vectors.rows):
        values = row.astype("<f4").tobytes() if as_base64 else row.tolist()  # bytes become base64
        data.append(Raw(encode({"object": "embedding", "index": index, "embedding": values})))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), vectors.usage.prompt_tokens)
    body = {"object": "list", "data": data, "model": asked or served, "usage": usage}
    return encode(body | weights_field(vectors.weights_version))
