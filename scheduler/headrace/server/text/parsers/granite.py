"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {…}}]`."""

import json

from headrace.server.text.parsers import json_calls
from headrace.server.text.parsers.format import Format, Message, Thinking
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import Steps, mark, spelled
from headrace.server.text.parsers.turn import Turn

CALLS = mark("<|tool_call|>")
# Granite 3.1 mostly begins its answer with this, in ordinary tokens, whatever its prompt says.
_SPELLED = "<tool_call>"


class Granite(Format):
    name = "granite"
    sign = r"(?s)<\|tool_call\|>.*<\|start_of_role\|>"
    opens = marks = CALLS

    def renders_calls(self, template: str) -> bool:
        return True

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        """IBM's templates show only `content`, so calls go there, as the model wrote them."""
        if not super().renders_calls(template):
            for message in messages:
                if calls := [call["function"] for call in message.get("tool_calls", ())]:
                    message["content"] += spelled(CALLS) + json.dumps(calls, ensure_ascii=False)
        return messages

    def read(self, turn: Turn, thinking: Thinking | None) -> Steps[None]:
        if turn.may_call and (yield from turn.source.is_at(_SPELLED, after_space=True)):
            yield from turn.attempt(json_calls.read_list(turn, _SPELLED))
        yield from super().read(turn, thinking)

    def read_calls(self, turn: Turn) -> Steps[None]:
        return json_calls.read_list(turn, CALLS)

    def answer_rule(self, rules: Rules) -> str:
        expected = rules.expected
        text = rules.content() if expected.constrained else rules.text_without(rf"\s*{_SPELLED}")
        if not expected.tools:
            return text
        call = json_calls.call_rule(rules, [*expected.tools.values()])
        listed, marker = rules.add(json_calls.list_rule(call, expected.parallel)), rules.text(CALLS)
        calls = f"({marker} | {rules.text(_SPELLED)}) {listed}"
        if expected.must_call:
            return calls
        return (
            f"{text} | {calls}"
            if expected.constrained
            else f"{text} ({marker} {listed})? | {calls}"
        )
