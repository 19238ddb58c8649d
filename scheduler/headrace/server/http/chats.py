"""What the three chat APIs share in making a `Chat`."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from msgspec import DecodeError, Raw, json

from headrace.server.http.bodies import ABSENT, json_text, parse
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import encode
from headrace.v1 import inference_pb2 as api

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_MAX_VARIABLES_BYTES = 256 << 10


class HasText(Protocol):
    @property
    def text(self) -> str: ...


def new_chat(variables: Raw, effort: Effort | None = None, thinks: bool | None = None) -> api.Chat:
    """The template gets `effort` and `thinks` by their usual names. `variables` override them."""
    values: dict[str, object] = {}
    if effort:
        values = {"enable_thinking": effort != "none", "reasoning_effort": effort}
    if thinks is not None:
        values["enable_thinking"] = thinks
    if variables != ABSENT:
        name = "chat_template_kwargs"
        if len(variables) > _MAX_VARIABLES_BYTES:
            raise BadField(name, f"{name} may have at most {_MAX_VARIABLES_BYTES} bytes")
        values |= parse(variables, dict[str, Raw], name)
    as_json = json_text(Raw(encode(values))) if values else ""
    return api.Chat(split_reasoning=True, template_variables_json=as_json)


def role_of(role: str) -> str:
    """Templates know OpenAI's developer by its older name."""
    return "system" if role == "developer" else role


def text_of(content: str | Iterable[HasText] | None, role: str) -> str:
    """An assistant's parts were one text until we split it, so nothing comes between them."""
    if isinstance(content, str):
        return content
    return ("" if role == "assistant" else "\n").join(part.text for part in content or ())


def arguments_of(text: str) -> str:
    """Templates need an object. But a client that got a cut call in a stream sends it back as it
    is, and refusing that would end its conversation for good.
    """
    with contextlib.suppress(DecodeError, RecursionError):
        if not text or bytes(json.decode(text, type=Raw)).startswith(b"{"):
            return text
    return encode({"INVALID_JSON": text}).decode()


def named_tool(name: str) -> str:
    if name in ("", "auto", "none", "required"):
        raise BadField("tool_choice", "tool_choice cannot single out a tool of this name", name)
    return name


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[api.ToolCall] = field(default_factory=list)
    call_id: str = ""


class Turns:
    """Gathers the pieces that Responses and Messages send one by one into the messages that
    templates expect: one system prompt, and one message for all that an assistant said at once.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, text: str) -> None:
        if role == "user":
            self._turns.append(_Turn(role, [text]))
        else:
            self._open(role).texts.append(text)

    def think(self, text: str) -> None:
        self._open("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        self._open("assistant").calls.append(api.ToolCall(id=id, name=name, arguments=arguments))

    def result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def add_to(self, chat: api.Chat) -> None:
        for turn in self._turns:
            chat.messages.add(
                role=turn.role,
                content=("\n\n" if turn.role == "system" else "").join(turn.texts),
                reasoning="".join(turn.thoughts),
                tool_calls=turn.calls,
                tool_call_id=turn.call_id,
            )

    def _open(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
