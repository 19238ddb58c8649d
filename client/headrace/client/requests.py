"""Builds request messages from plain Python values. The server checks the ranges."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from headrace.v1 import inference_pb2 as pb


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Message(TypedDict):
    role: str
    content: str | Sequence[TextPart]


# Text, token ids, or a conversation.
Prompt = str | Sequence[int] | Sequence[Message]
_PROMPT_KINDS = "a prompt is a str, a list of token ids or a list of messages"


class GenerateOptions(TypedDict, total=False):
    """The request's fields, as inference.proto describes them. None leaves a field unset."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None

    logprobs: int | None
    prompt_logprobs: bool | None
    priority: int | None
    cache_salt: str | None
    request_id: str | None
    model: str | None

    template_variables: Mapping[str, Any] | None
    add_generation_prompt: bool | None


def build_request(prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateRequest:
    if unknown := options.keys() - GenerateOptions.__optional_keys__:
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]

    def take(message: type[pb.Sampling | pb.Stopping | pb.Chat]) -> dict[str, Any]:
        names = message.DESCRIPTOR.fields_by_name
        return {name: fields.pop(name) for name in names if name in fields}

    sampling, stopping, chat = take(pb.Sampling), take(pb.Stopping), take(pb.Chat)
    return pb.GenerateRequest(
        **_prompt_field(prompt, chat),
        sampling=pb.Sampling(**sampling),
        stopping=pb.Stopping(**stopping),
        **fields,
    )


def build_tokenize_request(
    prompt: str | Sequence[Message], add_special_tokens: bool | None, **chat_options: Any
) -> pb.TokenizeRequest:
    chat = {name: value for name, value in chat_options.items() if value is not None}
    field = _prompt_field(prompt, chat)
    if "token_ids" in field:
        raise ValueError("tokenize takes a str or a list of messages, not token ids")
    return pb.TokenizeRequest(**field, add_special_tokens=add_special_tokens)


def text_of(content: object) -> str:
    """A message's content. OpenAI's text parts are joined by newlines, as vLLM joins them."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, bytes):
        return content.decode()
    if not isinstance(content, Sequence) or not all(isinstance(part, Mapping) for part in content):
        raise TypeError('content is a str, or a list of parts: {"type": "text", "text": "..."}')
    for part in content:
        if part.get("type") != "text":
            raise ValueError(f"content of type {part.get('type')!r} is not supported; only text is")
        if not isinstance(part.get("text"), str):
            raise TypeError('a text part needs a str under "text"')
    return "\n".join(part["text"] for part in content)


def _prompt_field(prompt: Any, chat_fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(f"{_PROMPT_KINDS}, not {type(prompt).__name__}")
    items = prompt if isinstance(prompt, str) else list(prompt)
    if isinstance(items, list) and all(isinstance(item, Mapping) for item in items):
        messages = [{**each, "content": text_of(each.get("content"))} for each in items]
        return {"chat": pb.Chat(messages=[pb.ChatMessage(**m) for m in messages], **chat_fields)}
    field = {"text": items} if isinstance(items, str) else {"token_ids": _token_ids(items)}
    if chat_fields:
        raise TypeError(f"{', '.join(chat_fields)} needs a list of messages as the prompt")
    return field


def _token_ids(items: list[Any]) -> pb.TokenIds:
    try:
        return pb.TokenIds(ids=items)
    except TypeError:
        kinds = " and ".join(sorted({type(item).__name__ for item in items}))
        raise TypeError(
            f"{_PROMPT_KINDS}, not a list of {kinds}; several prompts need a call each"
        ) from None
