"""The one reader of the text that users give us: UTF-8, or UTF-16 with a byte-order mark."""

from collections.abc import Iterable, Iterator
from io import IncrementalNewlineDecoder
from pathlib import Path

import webencodings

from headrace.wire.errors import StartupError


class UnreadableText(StartupError):
    """A file is missing, or is not text."""


def decode(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """The text as its bytes arrive, with the line ends of any system as newlines."""
    decoder = webencodings.IncrementalDecoder("utf-8", errors="strict")
    newlines, line = IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for chunk in chunks:
            yield (text := newlines.decode(decoder.decode(chunk)))
            line += text.count("\n")
        yield newlines.decode(decoder.decode(b"", final=True), final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UnreadableText(
            f"{name}, line {line}, is not {error.encoding.upper()} text; save it as UTF-8"
        ) from None


def decode_lines(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """Each line as soon as it is whole, since its writer may be waiting for an answer."""
    rest = ""
    for piece in decode(chunks, name):
        *lines, rest = (rest + piece).split("\n")
        yield from lines
    yield rest


def read_text(file: Path) -> str:
    try:
        return "".join(decode([file.read_bytes()], str(file)))
    except OSError as error:
        raise UnreadableText(f"cannot read {file}: {error.strerror}") from None


def read_entries(file: Path) -> list[str]:
    """A list with one entry on a line, such as bearer tokens, less blank lines and # comments."""
    lines = map(str.strip, read_text(file).splitlines())
    return [line for line in lines if line and not line.startswith("#")]
