"""Qwen2.5 and Qwen3, after Hermes: `<tool_call>{"name": "f", "arguments": {…}}</tool_call>`."""

from headrace.server.text.parsers import json_calls
from headrace.server.text.parsers.format import Format
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import Steps, mark
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.tools import Tool

OPEN, CLOSE = mark("<tool_call>"), mark("</tool_call>")


class Qwen3(Format):
    name = "qwen3"
    sign = r'<tool_call>(\\n|\s)*\{\\?"name'
    opens = OPEN
    marks = OPEN + CLOSE

    def read_calls(self, turn: Turn) -> Steps[None]:
        turn.source.take()
        yield from self.read_body(turn)
        yield from turn.source.expect_close(CLOSE)
        turn.source.take()
        turn.end_call()

    def read_body(self, turn: Turn) -> Steps[None]:
        return json_calls.read_call(turn)

    def calls_rule(self, rules: Rules, tools: list[Tool], parallel: bool) -> str:
        body = self.body_rule(rules, tools)
        call = rules.add(f'{rules.text(OPEN)} "\\n" {body} "\\n" {rules.text(CLOSE)}')
        return f'{call} ("\\n" {call})*' if parallel else call

    def body_rule(self, rules: Rules, tools: list[Tool]) -> str:
        return json_calls.call_rule(rules, tools)
