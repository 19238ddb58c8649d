"""One answer while it is read: takes what a format finds in it, and makes pieces of that."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from headrace.server.text.parsers.pieces import Call, Piece, Reasoning, Text
from headrace.server.text.parsers.source import Malformed, Source, Steps
from headrace.server.text.tools import Tool


class Start(Enum):
    """Where the prompt leaves the model."""

    FREE = auto()  # it may open its reasoning
    REASONING = auto()
    ANSWER = auto()
    MID_TEXT = auto()  # within the message that it continues


@dataclass(frozen=True, slots=True)
class Expected:
    """What a request allows its answers to be."""

    start: Start
    tools: Mapping[str, Tool]  # those that may be called
    must_call: bool
    parallel: bool
    constrained: bool
    max_reasoning_tokens: int | None


class Turn:
    """Calls are sent while they are written, before it is known that they will end well.

    If one that was announced then breaks, or the answer is cut, all of the answer's calls are void:
    they are sent again as text, and `called` is false. A broken call never gets its closing brace.
    """

    def __init__(self, expected: Expected, shown: Mapping[int, str]) -> None:
        self.expected = expected
        self.source = Source()
        self.pieces: list[Piece] = []
        self.may_call = bool(expected.tools)
        self.has_text = expected.start is Start.MID_TEXT
        self.is_reasoning = expected.start is Start.REASONING
        self.reasoning_tokens = 0
        self._shown = shown  # the text of each mark, which is empty for a special token
        self._has_reasoning = False
        self._announced = 0
        self._raw_calls: list[str] = []
        # Whitespace is held back, since that before a marker is only the format's layout.
        self._space = self._newlines = ""

    @property
    def called(self) -> bool:
        return bool(self._raw_calls)

    def is_special(self, mark: str) -> bool:
        return not self._shown[ord(mark)]

    def say(self, text: str) -> None:
        text = self._space + text
        body = text.rstrip() if self.may_call else text
        self._space = text[len(body) :]
        if self._raw_calls and not self.has_text:
            body = body.lstrip()
        if body:
            self.has_text = self.has_text or not body.isspace()
            self.pieces.append(Text(body))

    def think(self, text: str) -> None:
        text = self._newlines + text if self._has_reasoning else text.lstrip("\n")
        body = text.rstrip("\n")
        self._newlines = text[len(body) :]
        if body:
            self._has_reasoning = True
            self.pieces.append(Reasoning(body))

    def part(self) -> None:
        """Sets a further message apart from an earlier one of its kind."""
        if self.is_reasoning:
            self._newlines = "\n\n"
        elif self.has_text:
            self._space = "\n\n"

    def show(self, text: str) -> None:
        """Passes on text with marks that mean nothing where they stand."""
        (self.think if self.is_reasoning else self.say)(text.translate(self._shown))

    def attempt(self, calls: Steps[None]) -> Steps[None]:
        """Runs a reader of calls. What it has read becomes text if it raises Malformed."""
        before = self._announced
        taken: list[str] = []
        self.source.taken = taken
        try:
            yield from calls
        except Malformed:
            if self._announced > before or self.source.cut:
                self._void_calls()
            self.show("".join(taken))
        else:
            self._raw_calls.append(self._space + "".join(taken))
            self._space = ""
        self.source.taken = None

    def begin_call(self, name: str) -> Tool:
        if not (self.may_call and (tool := self.expected.tools.get(name))):
            raise Malformed
        self.pieces.append(Call(self._announced, f"call_{secrets.token_hex(12)}", name, ""))
        self._announced += 1
        return tool

    def add_arguments(self, text: str) -> None:
        if self.pieces and isinstance(last := self.pieces[-1], Call):
            last.arguments += text
        elif text:
            self.pieces.append(Call(self._announced - 1, "", "", text))

    def end_call(self) -> None:
        self.add_arguments("}")

    def finish(self) -> None:
        if self.source.cut:
            self._void_calls()
        if self._space and not self.called:
            self.pieces.append(Text(self._space))

    def _void_calls(self) -> None:
        if raw := "".join(self._raw_calls).translate(self._shown):
            self.pieces.append(Text(raw))
        self._raw_calls.clear()
        self.may_call = False
