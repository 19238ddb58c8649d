"""Mistral: `[TOOL_CALLS]f[ARGS]{…}` from its 11th tokenizer on, and before that a JSON list."""

import hashlib
import re

from headrace.server.text.parsers import json_calls
from headrace.server.text.parsers.format import Format, Message
from headrace.server.text.parsers.history import with_results
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import UNMARKED, Steps, mark
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.parsers.values import JsonReader
from headrace.server.text.tools import Tool

CALLS, ID, ARGS = mark("[TOOL_CALLS]"), mark("[CALL_ID]"), mark("[ARGS]")
_ID = "[A-Za-z0-9]{9}"


class Mistral(Format):
    name = "mistral"
    sign = r"\[ARGS\]"
    opens = CALLS
    marks = CALLS + ARGS
    optional_marks = ID

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        adapted: list[Message] = []
        for message, results in with_results(messages):
            calls = message.get("tool_calls", [])
            for place, call in enumerate(calls):
                call["id"] = _short_id(call.get("id") or f"{len(adapted)}.{place}")
            for result, call in zip(results, calls, strict=False):
                result.setdefault("tool_call_id", call["id"])
            adapted += [message, *results]
        reads_chunks = "[THINK]" in template and "reasoning_content" not in template
        for message in adapted:
            if "tool_call_id" in message:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
            if "tool_calls" in message and "both content and tool calls" in template:
                message["content"] = ""  # the third tokenizer has no place for it
            if reads_chunks and "reasoning" in message:
                thought = {"type": "thinking", "thinking": message["reasoning"]}
                message["content"] = [thought, {"type": "text", "text": message["content"]}]
        return adapted

    def read_calls(self, turn: Turn) -> Steps[None]:
        source = turn.source
        source.take()
        name = yield from source.span(UNMARKED)
        if (yield from source.accept(ID)):
            yield from source.span(UNMARKED)
        yield from source.expect(ARGS)
        tool = turn.begin_call(name.strip())
        yield from JsonReader(source).arguments(tool.parameters, turn.add_arguments)
        turn.end_call()

    def calls_rule(self, rules: Rules, tools: list[Tool], parallel: bool) -> str:
        id = f"({rules.text(ID)} /{_ID}/)?" if rules.has(ID) else ""
        call = rules.either(
            f"{rules.text(tool.name)} {id} {rules.text(ARGS)} {rules.arguments(tool)}"
            for tool in tools
        )
        return f"({rules.text(CALLS)} {call}){'+' if parallel else ''}"


class MistralList(Mistral):
    name = "mistral_list"
    sign = r"\[TOOL_CALLS\]"
    marks = CALLS
    optional_marks = ""

    def read_calls(self, turn: Turn) -> Steps[None]:
        return json_calls.read_list(turn, CALLS)

    def calls_rule(self, rules: Rules, tools: list[Tool], parallel: bool) -> str:
        end = rules.terminal(f'/(, "id": "{_ID}")?/ "}}"')
        calls = json_calls.list_rule(json_calls.call_rule(rules, tools, end=end), parallel)
        return f"{rules.text(CALLS)} {calls}"


def _short_id(id: str) -> str:
    """The templates refuse an id that is not nine letters or digits."""
    return id if re.fullmatch(_ID, id) else hashlib.sha256(id.encode()).hexdigest()[:9]
