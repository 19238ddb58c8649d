"""A request as it is behind the gate."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from headrace.server.text.answer import Answer
from headrace.wire.adapters import Adapter
from headrace.wire.plan import Sampling


def unpacked(ids: bytes) -> Sequence[int]:
    """A view, so a long prompt is not copied for each of its samples."""
    return memoryview(ids).cast("i")


@dataclass(frozen=True, slots=True)
class Admitted:
    """A request that the engine can finish."""

    prompt: bytes  # packed token ids
    prompt_tokens: int
    text_follows: Sequence[int]  # the ids whose text the answer's continues
    max_tokens: int
    sampling: Sampling
    stop_strings: list[str]
    eos_ids: frozenset[int]
    priority: int
    cache_salt: str
    n: int
    answer: Answer | None  # how a chat's answer is read
    trial: Callable[[], None] | None  # of a new grammar: slow, and due before it is submitted
    wants_answer: bool = True  # else only its prompt's scores or embedding
    model: str = ""  # as the request names it
    adapter: Adapter | None = None  # what that name stood for as it was submitted

    @classmethod
    def without_answer(
        cls, prompt: np.ndarray, sampling: Sampling, priority: int, cache_salt: str, model: str
    ) -> "Admitted":
        return cls(
            prompt=prompt.tobytes(),
            prompt_tokens=len(prompt),
            text_follows=(),
            max_tokens=1,
            sampling=sampling,
            stop_strings=[],
            eos_ids=frozenset(),
            priority=priority,
            cache_salt=cache_salt,
            n=1,
            answer=None,
            trial=None,
            wants_answer=False,
            model=model,
        )

    @property
    def prompt_ids(self) -> Sequence[int]:
        return unpacked(self.prompt)

    def sampling_of(self, sample: int) -> Sampling:
        if not sample:
            return self.sampling
        # Hashed, since with a sum the callers who count their seeds up would get equal samples.
        digest = hashlib.blake2b(f"{self.sampling.seed} {sample}".encode(), digest_size=8).digest()
        return structs.replace(self.sampling, seed=int.from_bytes(digest), prompt_logprobs=False)
