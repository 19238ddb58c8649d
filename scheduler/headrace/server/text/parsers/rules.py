"""Collects the Lark rules of one request's grammar."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from headrace.server.refusal import invalid
from headrace.server.text.grammars.lark import literal
from headrace.server.text.grammars.schema import checked_schema
from headrace.server.text.parsers.schemas import Schema
from headrace.server.text.parsers.source import MARKS
from headrace.server.text.parsers.turn import Expected
from headrace.server.text.tools import Tool

_MAX_SCHEMA_CHARS = 1 << 20
_ANY_OBJECT: Schema = json.loads(checked_schema('{"type": "object"}', ""))
_MARK_OR_TEXT = re.compile(f"([{MARKS}])|([^{MARKS}]+)")


class Rules:
    def __init__(
        self, expected: Expected, ids: Mapping[str, int], prose: str, stop_ids: Collection[int]
    ) -> None:
        """`ids` has the token of each mark, and `prose` is Lark for one token of free text."""
        self.expected = expected
        self._ids = ids
        self._prose = prose
        self._stop_ids = stop_ids
        self._lines: list[str] = []
        self._names = 0
        self._terminals: dict[tuple[str, bool], str] = {}
        self._json_rules: dict[str, str] = {}
        self._schema_chars = 0

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def add(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def terminal(self, body: str, lazy: bool = False) -> str:
        """One lexeme. A lazy one ends as soon as it can."""
        if (body, lazy) not in self._terminals:
            name = self._terminals[body, lazy] = self.new_name()
            self.define(name + "[lazy]" * lazy, self.define(name.upper(), body))
        return self._terminals[body, lazy]

    def either(self, choices: Iterable[str]) -> str:
        return self.add(" | ".join(choices))

    def has(self, mark: str) -> bool:
        return mark in self._ids

    def text(self, text: str) -> str:
        """Exactly this text, with its marks as their tokens."""
        parts = _MARK_OR_TEXT.findall(text)
        return " ".join(f"<[{self._ids[mark]}]>" if mark else literal(run) for mark, run in parts)

    def reasoning(self) -> str:
        # llguidance's `max_tokens=` would rule out rollback, which drafts need.
        most = self.expected.max_reasoning_tokens
        return self.prose() if most is None else f"{self._prose}{{0,{most}}}" if most else ""

    def prose(self) -> str:
        return f"{self._prose}*"

    def text_without(self, beginning: str) -> str:
        """Any text that does not begin with a match of this regex."""
        return self.terminal(f"/(?s:.+)/ & ~/{beginning}(?s:.*)/")

    def content(self) -> str:
        return "@answer" if self.expected.constrained else self.prose()

    def stop(self) -> str:
        """Optional, since the engine allows an end-of-sequence token wherever a grammar may end."""
        return f"<[{','.join(map(str, sorted(self._stop_ids)))}]>?" if self._stop_ids else ""

    def arguments(self, tool: Tool) -> str:
        return self._json(json.dumps(schema_of(tool), ensure_ascii=False), tool)

    def json(self, part: Schema, tool: Tool) -> str:
        """A JSON value under one part of the tool's schema."""
        root = schema_of(tool)
        kept = ("x-guidance", "$defs") if '"$ref"' in json.dumps(part) else ("x-guidance",)
        whole = part | {key: root[key] for key in kept if key in root}
        return self._json(json.dumps(whole, ensure_ascii=False), tool)

    def _json(self, schema: str, tool: Tool) -> str:
        if schema not in self._json_rules:
            self._schema_chars += len(schema)
            if self._schema_chars > _MAX_SCHEMA_CHARS:
                raise invalid(f"the schemas up to {tool.field} are too large to enforce together")
            self._json_rules[schema] = self.add(f"%json {schema}")
        return self._json_rules[schema]


def schema_of(tool: Tool) -> Schema:
    """What a grammar holds the tool's arguments to."""
    return tool.parameters if tool.enforced else _ANY_OBJECT
