"""Answers Tokenize and Detokenize, which need no engine. These run on the lanes' threads."""

from headrace.server.refusal import invalid
from headrace.server.requests.gate import Gate, check_range
from headrace.v1 import inference_pb2 as api

# This bounds the time for which one request can hold the interpreter lock.
_MAX_DETOKENIZE_IDS = 1 << 18


def tokenize(gate: Gate, request: api.TokenizeRequest) -> api.TokenizeResponse:
    gate.check_model(request.model)
    match request.WhichOneof("prompt"):
        case "text":
            add = request.add_special_tokens or not request.HasField("add_special_tokens")
            return api.TokenizeResponse(token_ids=gate.tokenizer.encode(request.text, add))
        case "chat":
            return api.TokenizeResponse(token_ids=gate.encode_chat(request.chat))
    raise invalid("a prompt is required: set text or chat")


def detokenize(gate: Gate, request: api.DetokenizeRequest) -> api.DetokenizeResponse:
    gate.check_model(request.model)
    most = max(_MAX_DETOKENIZE_IDS, gate.capacity.max_model_len)
    check_range("the number of token_ids", len(request.token_ids), 0, most)
    ids = gate.checked_ids("token_ids", request.token_ids).tolist()
    if request.each_token:
        return api.DetokenizeResponse(token_bytes=map(gate.tokenizer.token_bytes, ids))
    skip = request.skip_special_tokens or not request.HasField("skip_special_tokens")
    return api.DetokenizeResponse(text=gate.tokenizer.decode(ids, skip))
