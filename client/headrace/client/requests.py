"""Builds request messages from plain Python values. The server checks the ranges."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from headrace.client.chats import Message, build_chat, json_text
from headrace.v1 import inference_pb2 as pb

# Text, token ids, or a conversation.
Prompt = str | Sequence[int] | Sequence[Message]
Plain = str | Sequence[int]
_PROMPT_KINDS = "a prompt is a str, a list of token ids or a list of messages"


class ChatOptions(TypedDict, total=False):
    """How a conversation is rendered. Tools and `tool_choice` have OpenAI's shape."""

    template_variables: Mapping[str, Any] | None
    template_variables_json: Mapping[str, Any] | str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    split_reasoning: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class RequestOptions(TypedDict, total=False):
    priority: int | None
    cache_salt: str | None
    request_id: str | None
    model: str | None


class GenerateOptions(ChatOptions, RequestOptions, total=False):
    """The request's fields, as inference.proto describes them. None leaves a field unset."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    max_reasoning_tokens: int | None

    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None

    n: int | None
    logprobs: int | None
    processed_logprobs: bool | None
    prompt_logprobs: bool | None


class ScoreOptions(ChatOptions, RequestOptions, total=False):
    pass


class EmbedOptions(RequestOptions, total=False):
    dimensions: int | None


def build_request(prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateRequest:
    fields = _given(options, GenerateOptions.__optional_keys__)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if biases := fields.get("logit_bias"):  # OpenAI writes the ids as strings
        fields["logit_bias"] = {int(id): bias for id, bias in biases.items()}

    def take(message: type[pb.Sampling | pb.Stopping | pb.Chat | pb.Constraint]) -> dict[str, Any]:
        names = message.DESCRIPTOR.fields_by_name
        return {name: fields.pop(name) for name in names if name in fields}

    sampling, stopping, chat = take(pb.Sampling), take(pb.Stopping), take(pb.Chat)
    constraint = _constraint(take(pb.Constraint))
    return pb.GenerateRequest(
        **_prompt_field(prompt, chat),
        sampling=pb.Sampling(**sampling),
        stopping=pb.Stopping(**stopping),
        constraint=constraint,
        **fields,
    )


def build_score_request(
    context: Prompt, continuation: Plain, options: ScoreOptions
) -> pb.ScoreRequest:
    fields = _given(options, ScoreOptions.__optional_keys__)
    chat = {name: fields.pop(name) for name in ChatOptions.__optional_keys__ & fields.keys()}
    rest = _plain_field(continuation, "a continuation")
    if "text" in rest:
        fields["continuation_text"] = rest["text"]
    else:
        fields["continuation_ids"] = rest["token_ids"]
    return pb.ScoreRequest(**_prompt_field(context, chat), **fields)


def build_embed_request(inputs: Iterable[Plain], options: EmbedOptions) -> pb.EmbedRequest:
    if isinstance(inputs, str):
        raise TypeError("inputs is a list of texts or of lists of token ids, not a str")
    return pb.EmbedRequest(
        inputs=[pb.EmbedInput(**_plain_field(each, "an input")) for each in inputs],
        **_given(options, EmbedOptions.__optional_keys__),
    )


def build_tokenize_request(
    prompt: str | Sequence[Message], add_special_tokens: bool | None, options: ChatOptions
) -> pb.TokenizeRequest:
    field = _prompt_field(prompt, _given(options, ChatOptions.__optional_keys__))
    if "token_ids" in field:
        raise ValueError("tokenize takes a str or a list of messages, not token ids")
    return pb.TokenizeRequest(**field, add_special_tokens=add_special_tokens)


def _given(options: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
    return {name: value for name, value in options.items() if value is not None}


def _constraint(forms: dict[str, Any]) -> pb.Constraint | None:
    if len(forms) > 1:  # protobuf would keep the last
        raise TypeError(f"an answer takes one constraint, not {' and '.join(forms)}")
    match forms:
        case {"json_schema": schema}:
            return pb.Constraint(json_schema=json_text(schema))
        case {"choices": str()}:
            raise TypeError("choices is a list of strings, not a str")
        case {"choices": values}:
            return pb.Constraint(choices=pb.Choices(values=values))
    return pb.Constraint(**forms) if forms else None


def _prompt_field(prompt: Any, chat_fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(f"{_PROMPT_KINDS}, not {type(prompt).__name__}")
    items = prompt if isinstance(prompt, str) else list(prompt)
    if isinstance(items, list) and all(isinstance(item, Mapping) for item in items):
        return {"chat": build_chat(items, chat_fields)}
    field = {"text": items} if isinstance(items, str) else {"token_ids": _token_ids(items)}
    if chat_fields:
        raise TypeError(f"{', '.join(chat_fields)} needs a list of messages as the prompt")
    return field


def _plain_field(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, bytes | Mapping):
        with contextlib.suppress(TypeError):
            return {"token_ids": pb.TokenIds(ids=list(value))}
    raise TypeError(f"{what} is a str or a list of token ids")


def _token_ids(items: list[Any]) -> pb.TokenIds:
    try:
        return pb.TokenIds(ids=items)
    except TypeError:
        kinds = " and ".join(sorted({type(item).__name__ for item in items}))
        raise TypeError(
            f"{_PROMPT_KINDS}, not a list of {kinds}; several prompts need a call each"
        ) from None
