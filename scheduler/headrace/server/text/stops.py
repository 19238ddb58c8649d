"""Finds stop strings in text that arrives in pieces.

A stop string may spell a special token (a "marker"), though the answer's text leaves those out. For
the search, a marker is written as a "mark": a lone surrogate, which no text can contain.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from headrace.server.text.markers import Markers

_FIRST_MARK = 0xD800


class StopStrings:
    def __init__(self, stops: Sequence[str], markers: Markers, stop_ids: Collection[int]) -> None:
        self.held = ""  # the end of the text so far, while it may begin a stop string
        self._marks: dict[int, str] = {}

        def mark(marker: re.Match[str]) -> str:
            unused = chr(_FIRST_MARK + len(self._marks))
            return self._marks.setdefault(markers.ids[marker[0]], unused)

        # A token that ends the answer anyway is reported by its id.
        marked = {
            markers.pattern.sub(mark, stop): stop
            for stop in stops
            if markers.ids.get(stop) not in stop_ids
        }
        self._plain = _Search({stop: stop for stop in stops})
        self._marked = _Search({form: stop for form, stop in marked.items() if form != stop})
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))

    def find(self, text: str, token: int) -> tuple[str, str] | None:
        """The unsent text before the stop string that this token completes, and that string."""
        found = self._plain.find(text)
        if self._marks:
            marked = self._marked.find(text + self._marks.get(token, ""))
            found += [(rest.translate(self._unmark), stop) for rest, stop in marked]
        if not found:
            return None
        text = self.held + text
        start, stop = min((len(text) - len(rest), stop) for rest, stop in found)
        return text[:start], stop

    def push(self, text: str, token: int) -> str:
        """Takes a token's text, and returns what can no longer become part of a stop string."""
        held = self._plain.push(text)
        if self._marks:
            marked = self._marked.push(text + self._marks.get(token, ""))
            held = max(held, marked.translate(self._unmark), key=len)
        text, self.held = self.held + text, held
        return text.removesuffix(held)


class _Search:
    def __init__(self, stops: Mapping[str, str]) -> None:
        self._stops = stops  # by the form in which each is sought
        self._first_chars = {form[0] for form in stops}
        self._tail = ""

    def find(self, new: str) -> list[tuple[str, str]]:
        """For each stop string that ends within `new`: the text from its start on, and itself."""
        text, old = self._tail + new, len(self._tail)
        return [
            (text[start:], stop)
            for form, stop in self._stops.items()
            if (start := text.find(form, max(0, old - len(form) + 1))) >= 0
        ]

    def push(self, new: str) -> str:
        """Returns the longest end of the text that may begin a stop string."""
        text, self._tail = self._tail + new, ""
        for start, char in enumerate(text):
            if char in self._first_chars:
                tail = text[start:]
                if any(form.startswith(tail) and form != tail for form in self._stops):
                    self._tail = tail
                    break
        return self._tail
