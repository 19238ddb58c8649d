"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {…}}]`."""

import json

from headrace.server.text.parsers import json_calls
from headrace.server.text.parsers.format import Format, Message
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import Steps, mark, spelled
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.tools import Tool

CALLS = mark("<|tool_call|>")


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

    def read_calls(self, turn: Turn) -> Steps[None]:
        return json_calls.read_list(turn)

    def calls_rule(self, rules: Rules, tools: list[Tool], parallel: bool) -> str:
        return json_calls.list_rule(rules, CALLS, json_calls.call_rule(rules, tools), parallel)
