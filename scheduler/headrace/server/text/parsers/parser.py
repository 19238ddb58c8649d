"""Splits one sample's tokens into text, reasoning and calls, as they arrive."""

from headrace.server.text.parsers.dialect import Dialect
from headrace.server.text.parsers.pieces import Piece
from headrace.server.text.parsers.turn import Expected, Turn


class Parser:
    """Raises nothing, whatever the model writes."""

    def __init__(self, dialect: Dialect, expected: Expected) -> None:
        self._dialect = dialect
        self._turn = Turn(expected, dialect.shown)
        self._steps = dialect.format.read(self._turn, dialect.thinking)

    @property
    def called(self) -> bool:
        """After `finish`: whether the answer has calls that count."""
        return self._turn.called

    @property
    def reasoning_tokens(self) -> int:
        return self._turn.reasoning_tokens

    def push(self, token: int, text: str) -> list[Piece]:
        """`text` is the detokenizer's for this token."""
        turn = self._turn
        if mark := self._dialect.marks.get(token):
            text = text.removesuffix(self._dialect.shown[ord(mark)]) + mark
        elif turn.is_reasoning:
            turn.reasoning_tokens += 1
        turn.source.feed(text)
        next(self._steps, None)
        pieces, turn.pieces = turn.pieces, []
        return pieces

    def finish(self, text: str, cut: bool) -> list[Piece]:
        """`text` is what was still unsettled. `cut` says that a limit ended the answer."""
        turn = self._turn
        turn.source.feed(text)
        turn.source.ended, turn.source.cut = True, cut
        next(self._steps, None)
        turn.finish()
        return turn.pieces
