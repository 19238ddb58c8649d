"""An answer's text, which a format reads from left to right while it is still arriving.

A reader is a generator that yields whenever it needs more text. So it is written like a parser of a
whole string, and where the tokens were cut cannot change what it finds.

A marker token stands in the text as a "mark": a lone surrogate, which no text can contain. A marker
that the model spells out of smaller tokens thus stays text.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
Emit = Callable[[str], None]

MARKS = "\ud800-\udfff"  # for a regex's class of characters
UNMARKED = re.compile(f"[^{MARKS}]*")
SPACE = re.compile("[ \t\r\n]*")
SPELLINGS: dict[int, str] = {}  # by the mark's code point, as str.translate wants


@functools.cache
def mark(spelling: str) -> str:
    point = 0xD800 + len(SPELLINGS)
    SPELLINGS[point] = spelling
    return chr(point)


def spelled(text: str) -> str:
    return text.translate(SPELLINGS)


class Malformed(Exception):
    """The text is not the call that it began as."""


class Source:
    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # it was ended by a limit, and not by the model
        self.taken: list[str] | None = None  # if set, collects what is read
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, count: int = 1) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.taken is not None:
            self.taken.append(text)
        return text

    def peek(self, count: int = 1) -> Steps[str]:
        """The next characters, which are fewer only at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def stream(self, run: re.Pattern[str], emit: Emit) -> Steps[None]:
        """Passes on a run of characters as it arrives."""
        while True:
            if count := self._end_of(run) - self._at:
                emit(self.take(count))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def span(self, run: re.Pattern[str]) -> Steps[str]:
        parts: list[str] = []
        yield from self.stream(run, parts.append)
        return "".join(parts)

    def is_at(self, literal: str, after_space: bool = False) -> Steps[bool]:
        while True:
            start = self._end_of(SPACE) if after_space else self._at
            found = self._text[start : start + len(literal)]
            if found == literal or self.ended or not literal.startswith(found):
                return found == literal
            yield

    def accept(self, literal: str) -> Steps[bool]:
        if found := (yield from self.is_at(literal)):
            self.take(len(literal))
        return found

    def expect(self, *literals: str) -> Steps[None]:
        """Reads each in turn, with any whitespace before it."""
        for literal in literals:
            yield from self.span(SPACE)
            if not (yield from self.accept(literal)):
                raise Malformed

    def expect_close(self, *closes: str) -> Steps[None]:
        """A model may end its turn without closing its last call. Leaves the mark unread."""
        yield from self.span(SPACE)
        following = yield from self.peek()
        if following not in closes and (following or self.cut):
            raise Malformed

    def will_have(self, mark: str) -> Steps[bool]:
        """Waits for the mark or the end, and reads nothing."""
        while (place := self._text.find(mark, self._at)) < 0 and not self.ended:
            yield
        return place >= 0

    def ahead(self, run: re.Pattern[str]) -> str:
        """As much of a run as has arrived. Reads nothing."""
        return self._text[self._at : self._end_of(run)]

    def _end_of(self, run: re.Pattern[str]) -> int:
        match = run.match(self._text, self._at)
        return match.end() if match else self._at
