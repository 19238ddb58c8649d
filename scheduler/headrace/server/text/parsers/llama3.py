"""Llama 3.1 to 3.3: the answer is `{"name": "f", "parameters": {…}}`, perhaps behind a marker."""

import re

from headrace.server.text.parsers import json_calls
from headrace.server.text.parsers.format import Format, Message, Thinking
from headrace.server.text.parsers.history import one_call_in_a_turn
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import MARKS, SPACE, Malformed, Steps, mark
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.parsers.values import JsonReader

TAG, END_OF_MESSAGE = mark("<|python_tag|>"), mark("<|eom_id|>")
_NAME = re.compile(f'[^"\n{MARKS}]*')
_SEPARATOR = re.compile("[ \t\r\n;]*")
# What `_read_call` takes for the beginning of a call, up to the name.
_HEAD = r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"'


class Llama3(Format):
    name = "llama3"
    sign = r'"parameters\\?": '
    opens = TAG
    marks = TAG + END_OF_MESSAGE
    stops = END_OF_MESSAGE

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        return one_call_in_a_turn(messages)

    def read(self, turn: Turn, thinking: Thinking | None) -> Steps[None]:
        expected = turn.expected
        # Beside a constraint, whose JSON may look like anything, a call needs the marker.
        bare = turn.may_call and not expected.constrained and not turn.has_text
        if expected.must_call or (bare and (yield from turn.source.is_at("{", after_space=True))):
            yield from turn.attempt(self.read_calls(turn))
        yield from super().read(turn, thinking)

    def read_calls(self, turn: Turn) -> Steps[None]:
        source = turn.source
        yield from source.accept(TAG)
        while True:
            yield from _read_call(turn)
            yield from source.span(_SEPARATOR)
            if not (yield from source.is_at("{")):
                return

    def answer_rule(self, rules: Rules) -> str:
        expected = rules.expected
        if not expected.tools:
            return rules.content()
        call = json_calls.call_rule(rules, [*expected.tools.values()], "parameters")
        call, tag = f"{call} {rules.stop()}", rules.text(TAG)
        if expected.must_call:
            return f"{tag}? {call}"
        if expected.constrained:
            return f"{rules.content()} | {tag} {call}"
        names = "|".join(name.replace(".", r"\.") for name in expected.tools)
        text = rules.text_without(f'{_HEAD}({names})"')
        return f"{text} ({tag} {call})? | {tag}? {call}"


def _read_call(turn: Turn) -> Steps[None]:
    """Stricter than other formats, since JSON that is no call begins in the same way."""
    source = turn.source
    yield from source.expect("{")
    if (yield from source.is_at('"type"', after_space=True)):
        yield from source.expect('"type"', ":", '"function"', ",")
    yield from source.expect('"name"', ":", '"')
    name = yield from source.span(_NAME)
    yield from source.expect('"', ",")
    yield from source.span(SPACE)
    if not (
        (yield from source.accept('"parameters"')) or (yield from source.accept('"arguments"'))
    ):
        raise Malformed
    yield from source.expect(":")
    yield from JsonReader(source).arguments(turn.begin_call(name).parameters, turn.add_arguments)
    yield from source.expect("}")
    turn.end_call()
