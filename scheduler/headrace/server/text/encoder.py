"""Turns text into ids, and gives up early on a text that is far too long.

Encoding takes about 270 bytes of memory for each byte of text. A text's length does not say whether
it fits, since one token may stand for any amount of it. So a long text is first counted in pieces.
"""

import json
from typing import Any

from tokenizers import Tokenizer, models

# Prose and code have 3 to 5 bytes in a token, so a prompt that fits is seldom encoded twice.
_SUSPECT_BYTES_PER_TOKEN = 8
_PIECE_CHARS = 16 << 10
# A cut can shift the tokens behind it, as in a run of digits that are taken in threes.
_COUNT_HEADROOM = 2
# Unicode normalization composes at most this many characters into one.
_MOST_COMPOSED = 4
_LOCAL_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Prepend"}


class TooManyTokens(Exception):
    pass


class TextEncoder:
    """Uses only the library's batch methods, since only they release the interpreter lock."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        self._stripping = [token for token in added if token.lstrip or token.rstrip]
        self._countable = _is_local(tokenizer)
        self._margin = _MOST_COMPOSED * max(map(len, tokenizer.get_vocab()))

    def encode(
        self, text: str, add_special_tokens: bool = True, most: int | None = None
    ) -> list[int]:
        """Raises TooManyTokens if it finds, before the work, that there are more than `most`."""
        if most is not None and self._far_exceeds(text, most):
            raise TooManyTokens
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def _far_exceeds(self, text: str, most: int) -> bool:
        suspect = len(text.encode()) > max(_PIECE_CHARS, _SUSPECT_BYTES_PER_TOKEN * most)
        if not (suspect and self._countable):
            return False
        text, count = self._without_stripped_spaces(text), 0
        size = max(_PIECE_CHARS, 8 * self._margin)
        for start in range(0, len(text), size):
            piece = text[start : start + size]
            (encoding,) = self._tokenizer.encode_batch([piece], add_special_tokens=False)
            # Near a cut, these may be the fragments of what is one token in the whole text.
            inside = range(self._margin, len(piece) - self._margin)
            count += sum(begin in inside and end in inside for begin, end in encoding.offsets)
            if count > _COUNT_HEADROOM * most:
                return True
        return False

    def _without_stripped_spaces(self, text: str) -> str:
        """Some added tokens, as Phi-3's, swallow the whitespace beside them, however long."""
        for token in self._stripping:
            if token.content in text:
                parts = text.split(token.content)
                if token.lstrip:
                    parts[:-1] = map(str.rstrip, parts[:-1])
                if token.rstrip:
                    parts[1:] = map(str.lstrip, parts[1:])
                text = token.content.join(parts)
        return text


def steps_of(stage: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, as tokenizer.json spells them."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [leaf for each in inner for leaf in flatten(each)]

    return [] if stage is None else flatten(json.loads(stage.__getstate__()))


def _is_local(tokenizer: Tokenizer) -> bool:
    """Whether a piece tokenizes as it does within the whole, where a regex might delete it."""
    normalizers, splitters = steps_of(tokenizer.normalizer), steps_of(tokenizer.pre_tokenizer)
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        isinstance(tokenizer.model, models.BPE | models.Unigram)
        and all(step["type"] in _LOCAL_NORMALIZERS or _swaps_a_char(step) for step in normalizers)
        and not any(
            step.get("behavior") == "Removed" and not step.get("invert") for step in splitters
        )
        # A token that is matched after normalizing cannot be found in the text as it came.
        and not (normalizers and any(t.normalized and (t.lstrip or t.rstrip) for t in added))
    )


def _swaps_a_char(step: dict[str, Any]) -> bool:
    if step["type"] != "Replace":
        return False
    return len(step["pattern"].get("String", "")) == len(step["content"]) == 1
