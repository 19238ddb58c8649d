"""Qwen3.5 and Qwen3-Coder. Inside `<tool_call>`, each tag and each value has lines of its own:

    <function=f> <parameter=key> value </parameter> </function>

A string is written as it is, and any other value as JSON. Only the schema tells them apart.
"""

import re

from headrace.server.refusal import invalid
from headrace.server.text.parsers import schemas
from headrace.server.text.parsers.format import Message
from headrace.server.text.parsers.qwen3 import Qwen3
from headrace.server.text.parsers.rules import Rules, schema_of
from headrace.server.text.parsers.schemas import Schema
from headrace.server.text.parsers.source import MARKS, Emit, Malformed, Source, Steps
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.parsers.values import cast, escaped, quoted
from headrace.server.text.tools import Tool

_PARAMETER, _END, _LAST = "<parameter=", "</parameter>", "</function>"
_NAME = re.compile(f"[^>\n{MARKS}]*")
_PLAIN = re.compile("[^<\n]*")
_NULL = {"type": "null"}
_NULLS = ("null", "None")


class Qwen3Xml(Qwen3):
    name = "qwen3_xml"
    sign = r"<tool_call>(\\n|\s)*<function="

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        """Qwen3-Coder's first template fails on a tool without parameters."""
        if "tool.parameters.required" in template:
            for tool in tools:
                if isinstance(function := tool.get("function"), dict):
                    function.setdefault("parameters", {})
        return messages

    def read_body(self, turn: Turn) -> Steps[None]:
        source, emit = turn.source, turn.add_arguments
        tool = turn.begin_call((yield from _read_tag(source, "<function=")))
        emit("{")
        separator = ""
        while (yield from source.is_at(_PARAMETER, after_space=True)):
            key = yield from _read_tag(source, _PARAMETER)
            emit(f"{separator}{quoted(key)}: ")
            yield from source.accept("\n")
            yield from _read_value(source, tool, key, emit)
            separator = ", "
        yield from source.expect(_LAST)

    def body_rule(self, rules: Rules, tools: list[Tool]) -> str:
        return rules.either(_FunctionRule(rules, tool).whole() for tool in tools)


def _read_tag(source: Source, opening: str) -> Steps[str]:
    yield from source.expect(opening)
    name = yield from source.span(_NAME)
    yield from source.expect(">")
    return name


def _is_text(choices: list[Schema]) -> bool:
    """Whether a value is written as it is. A grammar writes other strings as JSON."""
    strings = [branch for branch in choices if branch.get("type") != "null"]
    if schemas.types(strings) - {"null"} != {"string"}:
        return False
    return all(
        schemas.listed_values(branch) is not None
        or (schemas.is_plain_string(branch) and (len(strings) == 1 or "minLength" not in branch))
        for branch in strings
    )


def _read_value(source: Source, tool: Tool, key: str, emit: Emit) -> Steps[None]:
    choices = schemas.member_schema(tool.parameters, key)
    types, is_text = schemas.types(choices), _is_text(choices)
    for null in _NULLS if "null" in types else ():
        if (yield from source.is_at(f"{null}\n{_END}")) or (yield from source.is_at(null + _END)):
            is_text, types = False, frozenset({"null"})
    if is_text:
        emit('"')
        # Negating the closing tag within a grammar's bounds would exhaust llguidance's lexer.
        for _ in range(max(b.get("minLength", 0) for b in choices) if tool.enforced else 0):
            if not (yield from source.peek()):
                raise Malformed
            emit(escaped(source.take()))
        yield from _read_text(source, lambda text: emit(escaped(text)))
        emit('"')
    else:
        parts: list[str] = []
        yield from _read_text(source, parts.append)
        emit(cast("".join(parts), types))


def _read_text(source: Source, emit: Emit) -> Steps[None]:
    """A closing tag ends the value only if the call goes on behind it."""
    while True:
        yield from source.stream(_PLAIN, emit)
        for text in ("\n" + _END, _END):
            if (yield from source.accept(text)):
                for following in (_PARAMETER, _LAST):
                    if (yield from source.is_at(following, after_space=True)):
                        return
                break
        else:
            text = source.take()
        if source.cut or not text:
            raise Malformed
        emit(text)


def _text_rule(rules: Rules, branch: Schema) -> str:
    """A string and its closing tag, which counts only behind the string's shortest length."""
    least, most = branch.get("minLength", 0), branch.get("maxLength", "")
    newline = "" if most == "" else r"\n?"
    return rules.terminal(f'/(?s:.{{{least},{most}}}){newline}/ "{_END}"', lazy=True)


class _FunctionRule:
    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._tool = tool
        self._root = schema_of(tool)

    def whole(self) -> str:
        rules, whole = self._rules, self._object()
        parts = [rules.text(f"<function={self._tool.name}>\n")]
        for key, schema, required in (members := schemas.members(whole)):
            if not _NAME.fullmatch(key):
                raise invalid(f"{self._tool.field} has a key that this model cannot write", key)
            tag = rules.text(f"{_PARAMETER}{key}>\n")
            parts.append(f'({tag} {self._value(schema)} "\\n"){"" if required else "?"}')
        others = whole.get("additionalProperties", True)
        if others is not False and not members and "properties" not in whole:
            tag = rules.terminal(f'"{_PARAMETER}" /[^<>\\n]+/ ">\\n"')
            parts.append(f'({tag} {self._value(others)} "\\n")*')
        return " ".join([*parts, rules.text(_LAST)])

    def _object(self) -> Schema:
        choices = schemas.objects(self._root)
        whole = choices[0] if len(choices) == 1 else {"anyOf": choices}
        if keywords := whole.keys() - schemas.OBJECT_KEYWORDS:
            raise invalid(
                f"{self._tool.field} cannot be enforced: this model writes each argument apart, "
                f"which rules out {min(keywords)} at #"
            )
        return whole

    def _value(self, schema: Schema) -> str:
        """Up to and including the closing tag."""
        rules, choices = self._rules, schemas.branches(schema, self._root)
        if {} in choices:
            return _text_rule(rules, {})
        is_text, end = _is_text(choices), rules.text("\n" + _END)
        words = [*_NULLS] if _NULL in choices else []
        options = []
        for branch in choices:
            if branch == {"type": "boolean"}:
                words += ["true", "false", "True", "False"]
            elif is_text and schemas.is_plain_string(branch):
                options.append(_text_rule(rules, branch))
            elif is_text and (values := schemas.listed_values(branch)) is not None:
                words += ["null" if value is None else value for value in values]
            elif is_text:
                words.append("null")
            elif branch != _NULL:
                options.append(f"{rules.json(branch, self._tool)} {end}")
        if words := [rules.text(f"{word}\n{_END}") for word in words if _END not in word]:
            options.append(rules.terminal(" | ".join(words), lazy=True))
        if not options:
            raise invalid(f"{self._tool.field} has a property that allows no value")
        return rules.either(options)
