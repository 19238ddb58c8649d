"""Turns ids into text: at once, or incrementally, so that the pieces join to the same text."""

import codecs
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Protocol

from tokenizers import Tokenizer, decoders

_MOST_TOKENS_IN_CHAR = 4
_FALLBACK_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_FALLBACK_TOKENS = list(_FALLBACK_BYTES)
# As in SentencePiece, each bad byte becomes a U+FFFD of its own.
_REPLACE_ESCAPES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class Detokenizer(Protocol):
    def push(self, token: int) -> str:
        """The text that this token settles. Special tokens and unknown ids have none."""

    def unsettled(self) -> str:
        """The rest of the text, if the answer were to end here."""


class TextDecoder:
    def __init__(self, tokenizer: Tokenizer, special: Container[int]) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._join = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        self._byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        self._token_bytes = functools.cache(lambda token: _bytes_of(self._spell(token) or ""))

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        # Only the batch method releases the interpreter lock.
        (text,) = self._tokenizer.decode_batch([ids], skip_special_tokens=skip_special_tokens)
        if not (self._byte_fallback and "\ufffd" in text):
            return str(text)
        # For one bad byte, the library has also replaced the whole characters in its run.
        spell = self._spell if skip_special_tokens else self._tokenizer.id_to_token
        detokenizer = FallbackDetokenizer(self._join, spell)
        return "".join(map(detokenizer.push, ids)) + detokenizer.unsettled()

    def new_detokenizer(self, before: Sequence[int] = ()) -> Detokenizer:
        """For text that continues the ids `before`, whose end decides its first space."""
        detokenizer: Detokenizer
        if self._byte_level:
            detokenizer = ByteDetokenizer(self._token_bytes)
            if before and (end := self._token_bytes(before[-1])) and end[-1:].isascii():
                return detokenizer  # no character is left unfinished
        else:
            kind = FallbackDetokenizer if self._byte_fallback else ContextDetokenizer
            detokenizer = kind(self._join, self._spell)
        last = [*itertools.islice(filter(self._spell, reversed(before)), _MOST_TOKENS_IN_CHAR)]
        for token in reversed(last):
            detokenizer.push(token)
        return SplitCharDetokenizer(detokenizer) if detokenizer.unsettled() else detokenizer

    def own_bytes(self, token: int) -> bytes:
        """What one token stands for in the midst of a text. A special token is spelled out."""
        spelling = self._tokenizer.id_to_token(token) or ""
        if token in self._special or not spelling:
            return spelling.encode()
        if self._byte_level:
            return _bytes_of(spelling)
        if self._byte_fallback and spelling in _FALLBACK_BYTES:
            return _FALLBACK_BYTES[spelling]
        return str(self._join(["a", spelling])).removeprefix("a").encode()

    def _spell(self, token: int) -> str | None:
        return None if token in self._special else self._tokenizer.id_to_token(token)


class ByteDetokenizer:
    """For byte-level vocabularies (Qwen, Llama 3), where a token is simply some bytes of UTF-8."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._partial = b""

    def push(self, token: int) -> str:
        data = self._partial + self._token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def unsettled(self) -> str:
        return self._partial.decode(errors="replace")


class ContextDetokenizer:
    """For vocabularies where a token's text depends on the token before it."""

    def __init__(
        self, join: Callable[[list[str]], str], spell: Callable[[int], str | None]
    ) -> None:
        self._join = join
        self._spell = spell
        self._context: list[str] = []  # the last settled token
        self._context_chars = 0
        self._pending: list[str] = []

    def push(self, token: int) -> str:
        if not (spelling := self._spell(token)):
            return ""
        self._pending.append(spelling)
        text = self.unsettled()
        if text.endswith("\ufffd") and not spelling.endswith("\ufffd"):  # half a character
            return ""
        self._settle(self._pending)
        self._pending = []
        return text

    def unsettled(self) -> str:
        return self._text_of(self._pending)

    def _text_of(self, spellings: list[str]) -> str:
        return self._join(self._context + spellings)[self._context_chars :] if spellings else ""

    def _settle(self, spellings: list[str]) -> None:
        self._context = spellings
        self._context_chars = len(self._join(spellings))


class FallbackDetokenizer(ContextDetokenizer):
    """For SentencePiece (Llama 2, Mistral, Phi-3), which spells rare characters as byte tokens.

    The library is given whole characters only, so what follows cannot change what was sent.
    """

    _partial = b""

    def push(self, token: int) -> str:
        if not (spelling := self._spell(token)):
            return ""
        if byte := _FALLBACK_BYTES.get(spelling):
            data = self._partial + byte
            chars, used = codecs.utf_8_decode(data, "surrogateescape", False)
            self._partial = data[used:]
            spellings = [_FALLBACK_TOKENS[b] for b in chars.translate(_REPLACE_ESCAPES).encode()]
        else:
            spellings = [*self.unsettled(), spelling]
            self._partial = b""
        text = self._text_of(spellings)
        if spellings:
            self._settle(spellings)
        return text

    def unsettled(self) -> str:
        return "\ufffd" * len(self._partial)


class SplitCharDetokenizer:
    """For a prompt that ends within a character: the answer gets it only by completing it."""

    def __init__(self, inner: Detokenizer) -> None:
        self._inner = inner
        self._prompts_share = inner.unsettled()

    def push(self, token: int) -> str:
        if text := self._inner.push(token):
            text, self._prompts_share = text.removeprefix(self._prompts_share), ""
        return text

    def unsettled(self) -> str:
        return self._inner.unsettled().removeprefix(self._prompts_share)


# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def _bytes_of(spelling: str) -> bytes:
    try:
        return bytes(_BYTE_OF[char] for char in spelling)
    except KeyError:  # an added token, which is spelled as plain text
        return spelling.encode()
