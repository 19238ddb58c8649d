"""Splits a chat's answer into text, reasoning and calls. Stop strings apply to the text alone."""

from collections.abc import Callable, Iterable

from headrace.server.text.parsers.parser import Parser
from headrace.server.text.parsers.pieces import Call, Piece, Reasoning, Text
from headrace.server.text.stops import StopStrings
from headrace.v1 import inference_pb2 as api

_NO_TOKEN = -1


class Splitter:
    def __init__(self, parser: Parser, new_stops: Callable[[], StopStrings] | None) -> None:
        self.parser = parser
        self.stop_string: str | None = None
        self._new_stops = new_stops
        self._stops = new_stops() if new_stops else None
        self._pieces: list[list[Piece]] = []  # for each token that the caller has not yet taken

    def push(self, token: int, text: str, may_stop: bool) -> None:
        pieces = self.parser.push(token, text)
        self._pieces.append(self._until_stop(pieces, token, may_stop) if self._stops else pieces)

    def finish(self, text: str, cut: bool, may_stop: bool) -> None:
        """Comes after the last token's `push`, with the text that was still unsettled."""
        rest = self.parser.finish(text, cut)
        if self.stop_string is not None:
            return
        if self._stops:
            rest = self._until_stop(rest, _NO_TOKEN, may_stop)
            rest += [Text(self._stops.held)] if self.stop_string is None else []
        self._pieces[-1] += rest

    def move_to(self, response: api.GenerateResponse, tokens: int, with_calls: bool) -> None:
        """Gives it the pieces of the next so many tokens."""
        pieces = [piece for each in self._pieces[:tokens] for piece in each]
        del self._pieces[:tokens]
        response.text = "".join(each.text for each in pieces if isinstance(each, Text))
        response.reasoning = "".join(each.text for each in pieces if isinstance(each, Reasoning))
        if with_calls:
            _add_calls(response, (each for each in pieces if isinstance(each, Call)))

    def _until_stop(self, pieces: list[Piece], token: int, may_stop: bool) -> list[Piece]:
        assert self._stops and self._new_stops
        kept: list[Piece] = []
        for piece in pieces or [Text("")]:  # a stop string may spell a token that has no text
            if not isinstance(piece, Text):
                if held := self._stops.held:  # a stop string does not reach across a call
                    kept.append(Text(held))
                    self._stops = self._new_stops()
                kept.append(piece)
            elif may_stop and (found := self._stops.find(piece.text, token)):
                text, self.stop_string = found
                return [*kept, Text(text)]
            else:
                kept.append(Text(self._stops.push(piece.text, token)))
        return kept


def _add_calls(response: api.GenerateResponse, parts: Iterable[Call]) -> None:
    by_index: dict[int, list[Call]] = {}
    for part in parts:
        by_index.setdefault(part.index, []).append(part)
    for index, own in by_index.items():
        arguments = "".join(part.arguments for part in own)
        response.tool_calls.add(index=index, id=own[0].id, name=own[0].name, arguments=arguments)
