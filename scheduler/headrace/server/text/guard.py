"""Keeps the markers that a caller typed apart from those of the template."""

import re
import secrets
from collections.abc import Callable, Collection, Mapping

from tokenizers import AddedToken, Tokenizer

from headrace.server.text.encoder import TextEncoder
from headrace.server.text.markers import Markers


class MarkerGuard:
    """The caller's markers are hidden behind codes while the template renders.

    Then they are put back, and the template's are swapped for secret aliases. A copy of the
    tokenizer that knows the aliases, and reads markers as plain text, encodes the prompt in one
    piece.
    """

    def __init__(self, tokenizer: Tokenizer, marker_ids: Collection[int]) -> None:
        """Guards the special tokens, and `marker_ids`."""
        added = tokenizer.get_added_tokens_decoder()
        special = {id: token for id, token in added.items() if token.special}
        plain = {id: added[id] for id in marker_ids if id not in special}
        # Some tokens match only in some places. An alias that did not would be left as digits.
        fickle = {
            id: AddedToken(
                token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for id, token in plain.items()
            if token.single_word or (token.normalized and tokenizer.normalizer)
        }
        self.changes_matches = bool(fickle)
        markers = special | plain | fickle
        copy = Tokenizer.from_str(tokenizer.to_str())
        copy.add_special_tokens([token.content for token in plain.values()])
        copy.encode_special_tokens = True
        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        code, alias = (str(10**30 + secrets.randbelow(10**30)) for _ in range(2))
        aliases = {id: f"<{alias}{id}>" for id in markers}
        copy.add_tokens([_renamed(markers[id], aliases[id]) for id in markers])
        self._encoder = TextEncoder(copy)
        self._true_ids = {copy.token_to_id(name): id for id, name in aliases.items()}

        spellings = {id: token.content for id, token in markers.items()}
        codes = {spelling: f"{code}{id:08}" for id, spelling in spellings.items()}
        separator = f"{code}{'9' * 8}"
        self._swaps = {
            **{spelling: aliases[id] for id, spelling in spellings.items()},
            **{hidden: marker for marker, hidden in codes.items()},
            separator: "",
        }
        self._marker_or_code = re.compile(rf"{Markers(spellings).pattern.pattern}|{code}[0-9]{{8}}")
        self.hide_all = _hider(spellings, codes, separator)
        self.hide_special = _hider({id: spellings[id] for id in special}, codes, separator)

    def encode(self, rendered: str, most: int | None) -> list[int]:
        text = self._marker_or_code.sub(lambda old: self._swaps.get(old[0], old[0]), rendered)
        ids = self._encoder.encode(text, add_special_tokens=False, most=most)
        return list(map(self._true_ids.get, ids, ids))


def _renamed(token: AddedToken, name: str) -> AddedToken:
    return AddedToken(
        name,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )


def _hider(
    spellings: Mapping[int, str], codes: Mapping[str, str], separator: str
) -> Callable[[str], str]:
    marker = Markers(spellings).pattern
    beginnings = {each[:end] for each in spellings.values() for end in range(1, len(each))}
    first_chars = Markers(dict(enumerate({each[0] for each in beginnings}))).pattern
    longest = max(map(len, beginnings), default=0)

    def hide(text: str) -> str:
        text = marker.sub(lambda found: codes[found[0]], text)
        # Half a marker must not join up with whatever the template puts next.
        trimmed = text.rstrip()
        for first in first_chars.finditer(trimmed, max(0, len(trimmed) - longest)):
            if trimmed[first.start() :] in beginnings:
                return trimmed + separator + text[len(trimmed) :]
        return text

    return hide
