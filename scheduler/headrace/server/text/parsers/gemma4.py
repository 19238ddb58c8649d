"""Gemma 4: `<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>`.

Arguments are JSON, but for bare keys, and for strings that stand unescaped between two markers.
"""

import json
import re
from typing import Any

from headrace.server.refusal import invalid
from headrace.server.text.parsers import schemas
from headrace.server.text.parsers.format import Format, Message
from headrace.server.text.parsers.history import with_results
from headrace.server.text.parsers.rules import Rules, schema_of
from headrace.server.text.parsers.schemas import Schema
from headrace.server.text.parsers.source import MARKS, Emit, Steps, mark
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.parsers.values import JsonReader, escaped, quoted
from headrace.server.text.tools import Tool

OPEN, CLOSE, QUOTE = mark("<|tool_call>"), mark("<tool_call|>"), mark('<|"|>')
RESPONSE = mark("<|tool_response>")
_BARE = re.compile(rf'[^:,"{{}}{MARKS}]*')
_QUOTED = re.compile(f"[^{QUOTE}]*")
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_ANY: Schema = {}


class Gemma4(Format):
    name = "gemma4"
    sign = r"<\|tool_call>call:"
    opens = OPEN
    marks = OPEN + CLOSE + QUOTE + RESPONSE
    stops = RESPONSE

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        """The first templates want results inside the turn that called. Later ones seek a name."""
        adapted = []
        for message, results in with_results(messages):
            calls = message.get("tool_calls", [])
            names = {call.get("id"): call["function"]["name"] for call in calls}
            for result, call in zip(results, calls, strict=False):
                name = names.get(result.get("tool_call_id", "")) or call["function"]["name"]
                result.setdefault("name", name)
            if results and "tool_call_id" not in template:
                responses = [{"name": r.get("name", ""), "response": r["content"]} for r in results]
                message, results = message | {"tool_responses": responses}, []
            adapted += [message, *results]
        return adapted

    def read_calls(self, turn: Turn) -> Steps[None]:
        source = turn.source
        yield from source.expect(OPEN, "call:")
        tool = turn.begin_call((yield from source.span(_BARE)).strip())
        yield from _Reader(source).arguments(tool.parameters, turn.add_arguments)
        yield from source.expect_close(CLOSE)
        source.take()
        turn.end_call()

    def calls_rule(self, rules: Rules, tools: list[Tool], parallel: bool) -> str:
        call = rules.either(
            f"{rules.text(f'call:{tool.name}')} {_ArgumentRules(rules, tool).whole()}"
            for tool in tools
        )
        return f"({rules.text(OPEN)} {call} {rules.text(CLOSE)}){'+' if parallel else ''}"


class _Reader(JsonReader):
    def opens_string(self, char: str) -> bool:
        return char in (QUOTE, '"')

    def key(self, emit: Emit) -> Steps[None]:
        if self.opens_string((yield from self.source.peek())):
            yield from self.string(emit)
        else:
            emit(quoted((yield from self.source.span(_BARE)).strip()))

    def string(self, emit: Emit) -> Steps[None]:
        if not (yield from self.source.accept(QUOTE)):
            return (yield from super().string(emit))
        emit('"')
        yield from self.source.stream(_QUOTED, lambda text: emit(escaped(text)))
        yield from self.source.expect(QUOTE)
        emit('"')


class _ArgumentRules:
    """A part of the schema that asks for more than shapes and lengths is written as JSON."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._tool = tool
        self._root = schema_of(tool)
        self._names: dict[int, str] = {}  # by the identity of a part, since parts may recur
        self._waiting: list[Any] = []

    def whole(self) -> str:
        name = self._define(self._rules.new_name(), schemas.objects(self._root))
        while self._waiting:
            part = self._waiting.pop()
            self._define(self._names[id(part)], schemas.branches(part, self._root))
        return name

    def _define(self, name: str, choices: list[Schema]) -> str:
        if not (body := " | ".join(filter(None, map(self._branch, choices)))):
            raise invalid(f"{self._tool.field} has a part that allows no value")
        return self._rules.define(name, body)

    def _name(self, part: Any) -> str:
        if id(part) not in self._names:
            self._names[id(part)] = self._rules.new_name()
            self._waiting.append(part)
        return self._names[id(part)]

    def _branch(self, branch: Schema) -> str:
        rules, kind = self._rules, branch.get("type")
        if not branch:
            return " | ".join(self._branch({"type": name}) for name in sorted(schemas.ANY_TYPE))
        if (values := schemas.listed_values(branch)) is not None:
            return " | ".join(rules.text(_written(value)) for value in values)
        if branch == {"type": "null"}:
            return '"null" | "None"'
        if schemas.is_plain_string(branch):
            counts = f"{branch.get('minLength', 0)},{branch.get('maxLength', '')}"
            return f"{rules.text(QUOTE)} /(?s:.{{{counts}}})/ {rules.text(QUOTE)}"
        if kind == "object" and branch.keys() <= schemas.OBJECT_KEYWORDS:
            return f'"{{" {self._members(branch)} "}}"'
        items = branch.get("items", _ANY)
        if kind == "array" and branch.keys() <= _ARRAY_KEYWORDS and isinstance(items, dict):
            least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
            return f'"[" {_listed(self._name(items), least, most)} "]"'
        return rules.json(branch, self._tool)

    def _members(self, branch: Schema) -> str:
        rules, members = self._rules, schemas.members(branch)
        others = branch.get("additionalProperties", _ANY)
        if others is not False and not members and "properties" not in branch:
            return _listed(
                rules.add(f'/[^\\s:,"{{}}][^\\n:,"{{}}]*:/ {self._name(others)}'), 0, None
            )
        # Built from the last member: `rest` follows an earlier one, and `first` does not.
        first = rest = '""'
        for key, part, required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            member = f"{rules.text(_key(key))} {self._name(part)}"
            first = rules.add(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = rules.add(f'("," {member}){"" if required else "?"} {rest}')
        return first


def _listed(item: str, least: int, most: float | None) -> str:
    if most == 0:
        return ""
    counts = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
    more = "" if most == 1 else f'("," {item}){{{counts}}}'
    return f"({item} {more}){'' if least else '?'}"


def _key(key: str) -> str:
    return f"{key}:" if _BARE.fullmatch(key) and key == key.strip() else f"{QUOTE}{key}{QUOTE}:"


def _written(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
