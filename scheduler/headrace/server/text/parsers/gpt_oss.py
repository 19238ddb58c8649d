"""gpt-oss's Harmony. An answer is a series of messages, whose headers say what each one is:

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{…}<|call|>
    <|start|>assistant<|channel|>final<|message|>text<|return|>

The recipient may also stand before the channel, where the template puts it.
"""

import json
import re

from headrace.server.text.parsers.format import Format, Message, Thinking
from headrace.server.text.parsers.history import one_call_in_a_turn
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import MARKS, UNMARKED, Steps, mark
from headrace.server.text.parsers.turn import Start, Turn
from headrace.server.text.parsers.values import JsonReader

START, CHANNEL, CONSTRAIN = mark("<|start|>"), mark("<|channel|>"), mark("<|constrain|>")
MESSAGE, END, CALL = mark("<|message|>"), mark("<|end|>"), mark("<|call|>")
_HEADER = re.compile(f"[^{MESSAGE}]*")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?([^\s{MARKS}]+)")
_NEXT = f"{END}{START}assistant"


class GptOss(Format):
    name = "gpt_oss"
    sign = r"<\|channel\|>commentary"
    marks = START + CHANNEL + CONSTRAIN + MESSAGE + END + CALL
    stops = CALL
    reasons = True

    def adapt(self, messages: list[Message], tools: list[Message], template: str) -> list[Message]:
        for tool in tools:
            if isinstance(function := tool.get("function"), dict):
                function["description"] = function.get("description") or ""
                _spell_defaults(function)
        for message in messages:
            # The template shows either before a call, and refuses both.
            if "tool_calls" in message and "thinking" in message and message["content"]:
                message["thinking"] += "\n\n" + message["content"]
                message["content"] = ""
        return one_call_in_a_turn(messages)

    def start(self, thinking: Thinking | None, last_mark: str | None) -> Start:
        return Start.MID_TEXT if last_mark == MESSAGE else Start.FREE

    def read(self, turn: Turn, thinking: Thinking | None) -> Steps[None]:
        source = turn.source
        if turn.expected.start is Start.MID_TEXT:
            yield from _read_body(turn)
        while (yield from source.peek()):
            if not (yield from source.will_have(MESSAGE)):
                # A header that was cut says nothing, but text that never had one is the answer.
                header = yield from source.span(_HEADER)
                if not source.cut or not re.match(f"[{MARKS}]", header) or "to=" in header:
                    turn.show(header.removeprefix(f"{START}assistant"))
                return
            header = source.ahead(_HEADER)
            if recipient := _RECIPIENT.search(header):
                yield from source.accept(f"{START}assistant")
                yield from turn.attempt(_read_call(turn, recipient[1]))
            else:
                source.take(len(header) + 1)
                turn.is_reasoning = f"{CHANNEL}analysis" in header
                turn.part()
            yield from _read_body(turn)

    def turn_rule(self, rules: Rules, thinking: Thinking | None) -> str:
        expected, text = rules.expected, rules.text
        content = rules.content()
        body = f'({text(" " + CONSTRAIN + "json")} | " json")? {text(MESSAGE)}'
        final = f"{text(CHANNEL + 'final')} {body} {content}"
        calls = []
        for tool in expected.tools.values():
            to = f" to=functions.{tool.name}"
            header = f"{text(f'{CHANNEL}commentary{to}')} | {text(f'{to}{CHANNEL}commentary')}"
            calls.append(f"({header}) {body} {rules.arguments(tool)} {rules.stop()}")
        call = rules.either(calls) if calls else ""
        if expected.start is Start.MID_TEXT:
            return f"{text(_NEXT)} {call}" if expected.must_call else content
        if expected.must_call or not call:
            answer = call or final
        elif expected.constrained:
            answer = f"{final} | {call}"
        else:
            preamble = f"{text(f'{CHANNEL}commentary{MESSAGE}')} {rules.prose()} {text(_NEXT)}"
            answer = f"{final} | ({preamble})? {call}"
        analysis = f"{text(f'{CHANNEL}analysis{MESSAGE}')} {rules.reasoning()} {text(_NEXT)}"
        return f"({analysis})? ({answer})"


def _spell_defaults(function: Message) -> None:
    """Beside `enum` or `oneOf`, the template fails on a default that is not a string."""
    match function:
        case {"parameters": {"properties": dict(properties)}}:
            for part in properties.values():
                is_choice = isinstance(part, dict) and (part.get("enum") or part.get("oneOf"))
                if is_choice and not isinstance(part.get("default", ""), str):
                    part["default"] = json.dumps(part["default"], ensure_ascii=False)


def _read_body(turn: Turn) -> Steps[None]:
    source = turn.source
    while True:
        yield from source.stream(UNMARKED, turn.think if turn.is_reasoning else turn.say)
        if (yield from source.peek()) in ("", START, CHANNEL) or source.take() == END:
            break
    turn.is_reasoning = False


def _read_call(turn: Turn, name: str) -> Steps[None]:
    source = turn.source
    yield from source.span(_HEADER)
    source.take()
    yield from JsonReader(source).arguments(turn.begin_call(name).parameters, turn.add_arguments)
    yield from source.expect_close(END, START)
    turn.end_call()
