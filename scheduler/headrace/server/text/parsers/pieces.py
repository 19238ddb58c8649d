"""What a parser makes of an answer."""

from dataclasses import dataclass


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Call:
    """A part of a call. Only the first has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str


Piece = Text | Reasoning | Call
