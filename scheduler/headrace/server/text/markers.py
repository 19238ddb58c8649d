"""Finds the spellings of special tokens ("markers") in text."""

import itertools
import re
from collections.abc import Collection, Mapping


class Markers:
    def __init__(self, spellings: Mapping[int, str]) -> None:
        self.ids = {spelling: id for id, spelling in spellings.items()}
        self.pattern = re.compile(_longest_of(self.ids) if self.ids else "(?!)")


def _longest_of(words: Collection[str]) -> str:
    """A regex that is a trie. A plain list would try each of Mistral's 1,000 markers in turn."""
    if len(words) == 1:
        return re.escape(*words)
    groups = itertools.groupby(sorted(filter(None, words)), key=lambda word: word[0])
    branches = [re.escape(first) + _longest_of([w[1:] for w in group]) for first, group in groups]
    if "" in words:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
