"""Follows each row's grammar on the host, with llguidance, and says which tokens may come next.

Every rank does the same work on the same tokens, and so gets the same masks.
"""

from array import array
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

import torch
from llguidance import LLExecutor, LLMatcher

from headrace.wire.arithmetic import ceil_div
from headrace.wire.drafts import MAX_DRAFTS
from headrace.wire.grammar import build_tokenizer, new_matcher
from headrace.wire.plan import TOKEN_TYPECODE, Failure, Join, Result, Vocabulary
from headrace.worker.base.device import Device

_DEAD_END = "NoExtensionBias"  # how llguidance's error begins when a grammar allows no token


class Matchers:
    """Each request compiles its own. `deep_copy` would share a lexer, with its lock and limits."""

    def __init__(self, vocabulary: Vocabulary, device: Device, most_masks: int) -> None:
        self._tokenizer = build_tokenizer(vocabulary)
        staging = device.staging((most_masks, ceil_div(self._tokenizer.vocab_size, 32)))
        self.masks = staging.view(torch.uint8)
        self._bytes = self.masks.numpy()
        self._layout = staging.data_ptr(), self.masks.shape[1], most_masks
        self._executor, self._compilers = LLExecutor(), ThreadPoolExecutor()
        self._compiling: dict[int, Future[LLMatcher]] = {}
        self._by_row: dict[int, LLMatcher] = {}

    def join(self, join: Join) -> None:
        """Compiles beside the prompt's forward pass."""
        self._by_row.pop(join.row, None)
        if stale := self._compiling.pop(join.row, None):
            stale.cancel()
        if join.sampling.grammar:
            self._compiling[join.row] = self._compilers.submit(self._compile, join)

    def of_rows(self, rows: list[int]) -> list[LLMatcher | None]:
        """Waits for those that are still being compiled."""
        for row in self._compiling.keys() & rows if self._compiling else ():
            self._by_row[row] = self._compiling.pop(row).result()
        return [*map(self._by_row.get, rows)]

    def advance(self, matchers: list[LLMatcher | None], result: Result) -> None:
        """Takes each run's matcher past its tokens. A run that failed has ended its request.

        A token takes about 2 µs, which is too little to wake threads for.
        """
        end = 0
        for matcher, size in zip(matchers, result.counts, strict=True):
            end += size
            if matcher and result.tokens[end - 1] >= 0:
                for token in result.tokens[end - size : end]:
                    matcher.consume_token(token)

    def fill(self, matchers: Iterable[LLMatcher], first: int) -> dict[int, Failure]:
        """Writes `masks` from line `first` on. Those that fail get empty ones, and are returned."""
        lines = [*zip(matchers, count(first))]
        self._executor.unsafe_compute_mask_ptr(lines, *self._layout)
        failures = {line: _cause(matcher) for matcher, line in lines if matcher.is_error()}
        for line in failures:
            self._bytes[line] = 0  # llguidance would allow EOS, and pass the answer off as whole
        return failures

    def allows(self, line: int, token: int) -> bool:
        byte, bit = divmod(token, 8)
        return byte < self._bytes.shape[1] and bool(self._bytes.item(line, byte) >> bit & 1)

    def forced(self, matcher: LLMatcher) -> list[int]:
        """The last may be a guess: the model is free to join the last forced bytes to others."""
        tokens = matcher.compute_ff_tokens()[: 1 + MAX_DRAFTS]
        if 0 < len(tokens) <= MAX_DRAFTS:
            whole, spelled = matcher.compute_ff_bytes(), self._tokenizer.decode_bytes(tokens)
            if len(whole) > len(spelled) and whole.startswith(spelled):
                tokens += self._tokenizer.tokenize_bytes(whole[len(spelled) :])
        return tokens

    def _compile(self, join: Join) -> LLMatcher:
        matcher = new_matcher(self._tokenizer, join.sampling.grammar)
        for token in array(TOKEN_TYPECODE, join.tokens)[join.prompt_len :]:
            matcher.consume_token(token)  # unlike `consume_tokens`, it takes EOS after the end
        return matcher


def _cause(matcher: LLMatcher) -> Failure:
    return Failure.NO_TOKEN if matcher.get_error().startswith(_DEAD_END) else Failure.GRAMMAR_LIMIT
