"""Recognizes how a checkpoint writes calls and reasoning, from its template and its vocabulary."""

import itertools
import re
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from headrace.server.text.parsers.format import Format, Thinking
from headrace.server.text.parsers.gemma4 import Gemma4
from headrace.server.text.parsers.gpt_oss import GptOss
from headrace.server.text.parsers.granite import Granite
from headrace.server.text.parsers.llama3 import Llama3
from headrace.server.text.parsers.mistral import Mistral, MistralList
from headrace.server.text.parsers.qwen3 import Qwen3
from headrace.server.text.parsers.qwen3_xml import Qwen3Xml
from headrace.server.text.parsers.source import SPELLINGS, mark, spelled
from headrace.server.text.parsers.turn import Start
from headrace.wire.errors import StartupError

# The first that fits is taken.
FORMATS = {
    format.name: format()
    for format in (Qwen3Xml, Qwen3, Gemma4, GptOss, Mistral, MistralList, Granite, Llama3)
}
_THINKINGS = (
    Thinking(mark("<think>"), mark("</think>"), gap="\n\n"),
    Thinking(mark("[THINK]"), mark("[/THINK]")),
    Thinking(mark("<|channel>"), mark("<channel|>"), label="thought\n"),
)
_LIKE_A_MARKER = re.compile(r"<.+>|\[.+\]")


class Dialect:
    def __init__(self, tokenizer: Tokenizer, template: str, format_name: str | None) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._added = {token.content: id for id, token in added.items()}
        self._size = tokenizer.get_vocab_size()
        self.format = self._named(format_name) if format_name else self._recognized(template)
        mentioned = [each for each in _THINKINGS if spelled(each.closes) in template]
        self.thinking = next((t for t in mentioned if not self._lacks(t.opens + t.closes)), None)
        self.reasons = bool(self.thinking or self.format.reasons)
        self.reasons_in_text = bool(mentioned) and not self.reasons

        marks = self.format.marks + self.format.optional_marks
        marks += self.thinking.opens + self.thinking.closes if self.thinking else ""
        self.ids = {each: self._added[spelled(each)] for each in marks if not self._lacks(each)}
        self.stop_ids = frozenset(self.ids[each] for each in self.format.stops)
        self.marks = {id: each for each, id in self.ids.items() if id not in self.stop_ids}
        self.shown = {
            ord(each): "" if added[id].special else spelled(each) for each, id in self.ids.items()
        }
        # A marker is a token that this template or any format reads, whether special or not.
        known = {*SPELLINGS.values(), "<tool_response>", "</tool_response>"}
        self.marker_ids = frozenset(self.ids.values()) | {
            id
            for spelling, id in self._added.items()
            if not added[id].special
            and (spelling in known or (_LIKE_A_MARKER.fullmatch(spelling) and spelling in template))
        }
        self._control_ids = self.marker_ids | {id for id, token in added.items() if token.special}

    def start(self, prompt: Sequence[int]) -> Start:
        last = next((id for id in reversed(prompt) if id in self._control_ids), -1)
        return self.format.start(self.thinking, self.marks.get(last))

    def prose(self, banned: Collection[int], with_calls: bool) -> str:
        """Lark for any one token of free text. `with_calls` lets it spell calls, unparsed."""
        calls = {self.ids[each] for each in self.format.marks if self.shown[ord(each)]}
        excluded = (self._control_ids - calls if with_calls else self._control_ids) | {*banned}
        edges = [-1, *sorted(id for id in excluded if id < self._size), self._size]
        gaps = [(a + 1, b - 1) for a, b in itertools.pairwise(edges) if b - a > 1]
        return f"<[{','.join(f'{first}-{last}' for first, last in gaps)}]>"

    def _lacks(self, marks: str) -> list[str]:
        return [spelled(each) for each in marks if spelled(each) not in self._added]

    def _recognized(self, template: str) -> Format:
        for format in FORMATS.values():
            if not self._lacks(format.marks) and re.search(format.sign, template):
                return format
        return Format()

    def _named(self, name: str) -> Format:
        if not (format := FORMATS.get(name)):
            raise StartupError(
                f"--tool-format must be one of {', '.join(sorted(FORMATS))}: {name!r}"
            )
        if lacking := self._lacks(format.marks):
            raise StartupError(
                f"--tool-format {name} needs the token {lacking[0]}, which the model lacks"
            )
        return format
