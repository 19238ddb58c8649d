"""Collects the Lark rules of one request's grammar."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from headrace.server.refusal import invalid
from headrace.server.text.grammars.lark import literal
from headrace.server.text.grammars.schema import checked_schema
from headrace.server.text.parsers.schemas import standalone
from headrace.server.text.parsers.source import MARKS
from headrace.server.text.parsers.turn import Expected
from headrace.server.text.tools import Tool

_MAX_SCHEMA_CHARS = 1 << 20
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
        self._checked_schemas: dict[str, str] = {}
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
        name = self.new_name()
        self.define(name + "[lazy]" * lazy, self.define(name.upper(), body))
        return name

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

    def content(self) -> str:
        return "@answer" if self.expected.constrained else self.prose()

    def stop(self) -> str:
        """Optional, since the engine allows an end-of-sequence token wherever a grammar may end."""
        return f"<[{','.join(map(str, sorted(self._stop_ids)))}]>?" if self._stop_ids else ""

    def schema(self, tool: Tool) -> dict[str, Any]:
        """What the tool's arguments are held to, checked as a whole."""
        if not (tool.strict or self.expected.must_call):
            return {"type": "object"}
        schema = tool.parameters | {"type": "object"}
        self._checked(schema, tool)
        return schema

    def arguments(self, tool: Tool) -> str:
        return self._json_rule(self.schema(tool), tool)

    def json(self, part: Any, root: dict[str, Any], tool: Tool) -> str:
        """A JSON value under one part of the schema `root`."""
        return self._json_rule(standalone(part, root), tool)

    def _json_rule(self, schema: dict[str, Any], tool: Tool) -> str:
        checked = self._checked(schema, tool)
        if checked not in self._json_rules:
            self._json_rules[checked] = self.add(f"%json {checked}")
        return self._json_rules[checked]

    def _checked(self, schema: dict[str, Any], tool: Tool) -> str:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        if text not in self._checked_schemas:
            self._schema_chars += len(text)
            if self._schema_chars > _MAX_SCHEMA_CHARS:
                raise invalid(f"the schemas up to {tool.field} are too large to enforce together")
            self._checked_schemas[text] = checked_schema(text, tool.field)
        return self._checked_schemas[text]
