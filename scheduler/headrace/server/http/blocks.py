"""An answer as a list of blocks of reasoning, text and calls, as Responses and Messages give it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from headrace.server.http.jobs import Run, Writer
from headrace.v1 import inference_pb2 as api

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call: api.ToolCall = field(default_factory=api.ToolCall)  # has a call's id, name and index
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """In a stream, one block is open at a time."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._blocks: list[Block] = []
        self._begun = False

    @abstractmethod
    def _begin(self) -> bytes: ...

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _extend(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _end(self, last: api.GenerateResponse) -> bytes: ...

    def events(self, response: api.GenerateResponse) -> bytes:
        events = b"" if self._begun else self._begin()
        self._begun = True
        for kind, piece, call in self._pieces(response):
            if not self._continues(kind, call):
                events += self._close(self._blocks[-1]) if self._blocks else b""
                events += self._open(self._new_block(kind, call))
            if piece:
                self._blocks[-1].pieces.append(piece)
                events += self._extend(self._blocks[-1], piece)
        if response.finish_reason:
            events += self._close(self._blocks[-1]) if self._blocks else b""
            events += self._end(response)
        return events

    def _take_whole(self, response: api.GenerateResponse) -> None:
        for kind, piece, call in self._pieces(response):
            self._new_block(kind, call).pieces.append(piece)

    def _pieces(
        self, response: api.GenerateResponse
    ) -> list[tuple[Kind, str, api.ToolCall | None]]:
        pieces: list[tuple[Kind, str, api.ToolCall | None]] = []
        if reasoning := response.reasoning:
            pieces.append(("reasoning", reasoning, None))
        if text := response.text:
            pieces.append(("text", text, None))
        if calls := response.tool_calls:
            pieces += [("call", call.arguments, call) for call in calls]
            # The rest of a call that is open came before any text beside it.
            pieces.sort(key=lambda each: not (each[2] and self._continues("call", each[2])))
        return pieces

    def _continues(self, kind: Kind, call: api.ToolCall | None) -> bool:
        if not self._blocks or (last := self._blocks[-1]).kind != kind:
            return False
        return call is None or call.index == last.call.index

    def _new_block(self, kind: Kind, call: api.ToolCall | None) -> Block:
        self._blocks.append(Block(kind, len(self._blocks), call or api.ToolCall()))
        return self._blocks[-1]
