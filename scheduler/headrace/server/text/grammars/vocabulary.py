"""The tokenizer as grammars see it: markers are tokens without text, which only an id can name."""

from collections.abc import Collection
from typing import Any

import msgspec

from headrace.wire.plan import Vocabulary

_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def hidden_name(spelling: str) -> str:
    """llguidance encodes the text that a grammar forces, and fails if that spells a special token.

    So those are given names that no text has. The character is one that Unicode never assigns.
    """
    return f"<\U0010ffff{spelling.removeprefix('<')}"


def make_vocabulary(
    tokenizer_json: str, marker_ids: Collection[int], eos_ids: Collection[int]
) -> Vocabulary:
    """Raises ValueError if no id could end an answer."""
    tokenizer = msgspec.json.decode(tokenizer_json)
    model = tokenizer["model"]
    pieces = model["vocab"]  # Unigram's is a list of spellings with their scores
    ids = pieces if isinstance(pieces, dict) else {p: id for id, (p, _) in enumerate(pieces)}
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    marked = {*marker_ids, *eos_ids} | {id for id, token in added.items() if token["special"]}
    for spelling, id in ids.items():
        if id in marked:
            added.setdefault(id, {"id": id, "content": spelling, **_FLAGS})
    if not (known_eos := sorted(added.keys() & eos_ids)):
        raise ValueError("it has no end-of-sequence token")

    names = {}
    for id, token in [*added.items()]:
        spelling = token["content"]
        looks_special = spelling.startswith("<") and spelling.endswith(">")  # to llguidance
        if id not in marked and looks_special and spelling in ids:
            del added[id]  # as a plain token, Gemma's <table> can be part of a string
        elif id in marked or looks_special:
            names[spelling] = hidden_name(spelling)
            token.update(content=names[spelling], special=True)
    tokenizer["added_tokens"] = [added[id] for id in sorted(added)]
    tokenizer["post_processor"] = None
    _rename(model, {old: new for old, new in names.items() if old in ids})
    return Vocabulary(msgspec.json.encode(tokenizer).decode(), tuple(known_eos))


def _rename(model: dict[str, Any], names: dict[str, str]) -> None:
    if not names:
        return
    if isinstance(pieces := model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): id for piece, id in pieces.items()}
    else:
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in pieces]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if merges := model.get("merges"):
        model["merges"] = [(a, b) for a, b in merges if names.keys().isdisjoint((a, b, a + b))]
