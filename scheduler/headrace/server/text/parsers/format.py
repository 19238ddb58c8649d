"""What a format defines, and the shape of most answers: reasoning, then text and calls."""

import re
from dataclasses import dataclass
from typing import Any

from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import UNMARKED, Steps
from headrace.server.text.parsers.turn import Start, Turn
from headrace.server.text.tools import Tool

Message = dict[str, Any]
_BROKEN_CHARS = re.compile("\ufffd*")


@dataclass(frozen=True, slots=True)
class Thinking:
    """Reasoning is written as `opens`, `label`, its text, `closes` and `gap`."""

    opens: str
    closes: str
    label: str = ""
    gap: str = ""


class Format:
    """By itself, this is a model that calls no tools. Attributes hold marks, not spellings."""

    name = ""
    sign = ""  # a regex that is found in its templates
    opens = ""  # the mark before a call
    marks = ""  # all that its vocabulary must have
    optional_marks = ""
    stops = ""  # marks that end a turn with calls
    reasons = False  # it has reasoning of its own, in place of a `Thinking`

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        """Changes a chat in OpenAI's shape where the format's templates need another."""
        return messages

    def renders_calls(self, template: str) -> bool:
        return "tool_calls" in template

    def read_calls(self, turn: Turn) -> Steps[None]:
        """Reads from the mark `opens` to the end of a call, or of a list of them."""
        raise NotImplementedError

    def calls_rule(self, rules: Rules, tools: list[Tool], parallel: bool) -> str:
        """Lark for one call, or if `parallel` for one or more."""
        raise NotImplementedError

    def read(self, turn: Turn, thinking: Thinking | None) -> Steps[None]:
        source = turn.source
        if thinking and turn.is_reasoning:
            yield from self._read_reasoning(turn, thinking)
        while True:
            yield from source.stream(UNMARKED, turn.say)
            if not (mark := (yield from source.peek())):
                return
            if mark == self.opens and turn.may_call:
                yield from turn.attempt(self.read_calls(turn))
            # Within the text, a marker that has a spelling is only being mentioned.
            elif (
                thinking and mark == thinking.opens and (turn.is_special(mark) or not turn.has_text)
            ):
                source.take()
                yield from source.accept(thinking.label)
                yield from self._read_reasoning(turn, thinking)
            else:
                turn.show(source.take())

    def _read_reasoning(self, turn: Turn, thinking: Thinking) -> Steps[None]:
        source, turn.is_reasoning = turn.source, True
        while True:
            yield from source.stream(UNMARKED, turn.think)
            if (mark := (yield from source.peek())) in ("", thinking.closes):
                break
            if mark == self.opens and turn.may_call:
                # It is a draft if the reasoning is closed later, and else the model forgot to.
                tokens = turn.reasoning_tokens
                if not ((yield from source.will_have(thinking.closes)) or source.cut):
                    turn.is_reasoning, turn.reasoning_tokens = False, tokens
                    return
            turn.show(source.take())
        turn.is_reasoning = False
        source.take()
        if turn.expected.max_reasoning_tokens is not None:
            # The limit may fall within a character, whose bytes come out after a special token.
            yield from source.span(_BROKEN_CHARS)
        for char in thinking.gap:
            yield from source.accept(char)

    def start(self, thinking: Thinking | None, last_mark: str | None) -> Start:
        """`last_mark` is that of the prompt's last control token, if it has one."""
        if thinking and last_mark in (thinking.opens, thinking.closes):
            return Start.REASONING if last_mark == thinking.opens else Start.ANSWER
        return Start.FREE

    def turn_rule(self, rules: Rules, thinking: Thinking | None) -> str:
        """Lark for the whole answer."""
        expected, reasoning = rules.expected, ""
        if thinking and expected.start in (Start.FREE, Start.REASONING):
            reasoning = f"{rules.reasoning()} {rules.text(thinking.closes + thinking.gap)}"
            if expected.start is Start.FREE:
                reasoning = f"({rules.text(thinking.opens + thinking.label)} {reasoning})?"
        answer = self.answer_rule(rules)
        return f"{reasoning} ({answer})" if reasoning else answer

    def answer_rule(self, rules: Rules) -> str:
        expected = rules.expected
        if not expected.tools:
            return rules.content()
        calls = self.calls_rule(rules, [*expected.tools.values()], expected.parallel)
        calls = rules.add(f"({calls}) {rules.stop()}")
        if expected.must_call:
            return calls
        content = rules.content()
        return f"{content} | {calls}" if expected.constrained else f"{content} {calls}?"
