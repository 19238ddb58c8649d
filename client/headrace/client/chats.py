"""Conversations in OpenAI's shape: messages and tools go in, and an answer comes back as a turn."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from headrace.v1 import inference_pb2 as pb

_TOOL_CHOICES = ("auto", "none", "required")


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Message(TypedDict):
    role: str
    content: str | Sequence[TextPart] | None
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any] | pb.ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


def as_message(answer: pb.GenerateResponse | Iterable[pb.GenerateResponse]) -> Message:
    """The assistant's turn to append to a chat, from a whole answer or from one sample's stream."""
    responses = [answer] if isinstance(answer, pb.GenerateResponse) else list(answer)
    if len({each.index for each in responses}) != 1:
        raise ValueError("as_message takes the responses of exactly one sample")
    message = Message(role="assistant", content="".join(each.text for each in responses))
    if reasoning := "".join(each.reasoning for each in responses):
        message["reasoning"] = reasoning
    if responses[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS:
        calls: dict[int, list[pb.ToolCall]] = {}
        for part in (part for each in responses for part in each.tool_calls):
            calls.setdefault(part.index, []).append(part)
        message["tool_calls"] = [*map(_joined, calls.values())]
    return message


def _joined(parts: list[pb.ToolCall]) -> dict[str, Any]:
    function = {"name": parts[0].name, "arguments": "".join(each.arguments for each in parts)}
    return {"id": parts[0].id, "type": "function", "function": function}


def build_chat(messages: Iterable[Mapping[str, Any]], options: Mapping[str, Any]) -> pb.Chat:
    converters: dict[str, Any] = {
        "tools": _tools,
        "tool_choice": _tool_choice,
        "template_variables_json": json_text,
    }
    converted = {name: converters[name](options[name]) for name in converters.keys() & options}
    return pb.Chat(messages=map(_message, messages), **{**options, **converted})


def json_text(value: object) -> str:
    """A str is taken to be JSON already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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


def _message(given: Mapping[str, Any]) -> pb.ChatMessage:
    # OpenAI's client dumps a message with fields that are null or empty, such as `refusal`.
    fields = {name: value for name, value in given.items() if value not in (None, [])}
    if "reasoning_content" in fields:  # the name that templates and other servers use
        fields.setdefault("reasoning", fields.pop("reasoning_content"))
    fields["content"] = text_of(fields.get("content"))
    fields["tool_calls"] = map(_tool_call, fields.get("tool_calls", ()))
    return pb.ChatMessage(**fields)


def _tool_call(call: Mapping[str, Any] | pb.ToolCall) -> pb.ToolCall:
    if isinstance(call, pb.ToolCall):
        return call
    function = _function(call, "a tool call")
    arguments = json_text(function.get("arguments", {}))
    return pb.ToolCall(id=call.get("id", ""), name=function["name"], arguments=arguments)


def _tools(tools: Iterable[Mapping[str, Any]]) -> list[pb.Tool]:
    if isinstance(tools, str | Mapping):
        raise TypeError(f"tools is a list, not a {type(tools).__name__}")
    return [*map(_tool, tools)]


def _tool(tool: Mapping[str, Any]) -> pb.Tool:
    function = _function(tool, "a tool")
    parameters = function.get("parameters")
    return pb.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters="" if parameters is None else json_text(parameters),
        strict=function.get("strict"),
        definition=json_text(tool) if function is not tool else "",
    )


def _tool_choice(choice: str | Mapping[str, Any]) -> str:
    if isinstance(choice, str):
        return choice
    name: str = _function(choice, "tool_choice")["name"]
    if name in _TOOL_CHOICES:
        raise ValueError(f"tool_choice cannot name a tool that is called {name!r}")
    return name


def _function(given: object, what: str) -> Mapping[str, Any]:
    """OpenAI nests the fields under "function". They may also stand at the top."""
    if isinstance(given, Mapping):
        if (kind := given.get("type", "function")) != "function":
            raise ValueError(f"{what} of type {kind!r} is not supported; only functions are")
        function = given.get("function", given)
        if isinstance(function, Mapping) and "name" in function:
            return function
    raise TypeError(what + ' is a dict: {"type": "function", "function": {"name": "...", ...}}')
