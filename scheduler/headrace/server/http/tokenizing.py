"""vLLM's /tokenize and /detokenize. These run on the lanes' threads."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Raw

from headrace.server.http.bodies import ABSENT, Body, Few, Int32, parse_body
from headrace.server.http.chats import new_chat
from headrace.server.http.errors import BadField
from headrace.server.http.openai.messages import Messages, add_messages, add_tools, set_opening
from headrace.server.requests import tokenizing
from headrace.server.requests.gate import Gate
from headrace.v1 import inference_pb2 as api


class TokenizeRequest(Body):
    fixed: ClassVar[dict[str, Any]] = {"return_token_strs": False}

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Few[Raw] | None = None
    chat_template_kwargs: Raw = ABSENT
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class DetokenizeRequest(Body):
    holds_ids = True

    tokens: Annotated[list[Int32], Meta(max_length=1 << 20)]
    model: str = ""


def tokenize(gate: Gate, data: bytes) -> dict[str, Any]:
    body = parse_body(data, TokenizeRequest)
    if (body.prompt is None) == (body.messages is None):
        raise BadField("prompt", "send either prompt or messages")
    request = api.TokenizeRequest(model=body.model, add_special_tokens=body.add_special_tokens)
    if body.messages:
        if body.add_special_tokens:
            raise BadField("add_special_tokens", "add_special_tokens must be false with messages")
        request.chat.CopyFrom(new_chat(body.chat_template_kwargs))
        add_messages(request.chat, body.messages)
        add_tools(request.chat, body.tools)
        set_opening(request.chat, body.add_generation_prompt, body.continue_final_message)
    elif body.tools:
        raise BadField("tools", "tools need messages, not a prompt")
    else:
        request.text = body.prompt or ""
    ids = [*tokenizing.tokenize(gate, request).token_ids]
    return {"count": len(ids), "max_model_len": gate.capacity.max_sequence_len, "tokens": ids}


def detokenize(gate: Gate, data: bytes) -> dict[str, Any]:
    body = parse_body(data, DetokenizeRequest)
    request = api.DetokenizeRequest(
        model=body.model, token_ids=body.tokens, skip_special_tokens=False
    )
    return {"prompt": tokenizing.detokenize(gate, request).text}
