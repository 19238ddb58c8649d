"""The shapes of load, and the requests that make one round of each."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from headrace.client import build_request


class Workload(Struct, frozen=True, kw_only=True):
    name: str
    about: str = ""
    prompt_tokens: int
    output_tokens: int
    shared_prefix_tokens: int = 0  # these are part of `prompt_tokens`
    requests: int  # in a round; or conversations, if there are more turns
    turns: int = 1  # each adds `prompt_tokens` to the whole conversation so far
    # The prompts are a file's, `prompt_tokens` is their mean, and answers may end early.
    prompt_file: str | None = None
    # Either a closed loop, where each stream sends its next request when its last has ended,
    streams: int | None = None
    # or an open loop of Poisson arrivals, whatever the server does.
    rate_per_s: float | None = None

    @property
    def lanes(self) -> int:
        """The most requests that can be open at once."""
        return self.streams or self.requests

    @property
    def is_one_batch(self) -> bool:
        return self.streams == self.requests and self.turns == 1 and not self.prompt_file

    @property
    def longest_sequence(self) -> int:
        return self.turns * (self.prompt_tokens + self.output_tokens)


def _batch(name: str, about: str, prompt: int, output: int, streams: int, shared: int) -> Workload:
    return Workload(
        name=name,
        about=about,
        prompt_tokens=prompt,
        output_tokens=output,
        shared_prefix_tokens=shared,
        requests=streams,
        streams=streams,
    )


WORKLOADS = {
    row[0]: _batch(*row)
    for row in [
        # name, about, prompt, output, streams, shared prefix
        ("A", "single stream", 512, 128, 1, 0),
        ("B", "interactive", 256, 128, 8, 0),
        ("C", "busy", 256, 128, 16, 0),
        ("D", "long prompt", 2048, 128, 1, 0),
        ("E", "long context", 8192, 64, 1, 0),
        ("F", "saturated", 1024, 256, 256, 0),
        ("G", "agents sharing a prefix", 4224, 128, 64, 4096),
    ]
}
WORKLOADS["H"] = replace(_batch("H", "conversations", 1024, 128, 16, 0), turns=6)


class BenchSampling(Struct, frozen=True, kw_only=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    json_schema: str | None = None  # with one, answers may end early


class Lane(NamedTuple):
    """Conversations, one after the other. A turn is a serialized request for its new part."""

    delay_s: float  # from the start of the round to the first
    conversations: list[list[bytes]]


def draw_round(
    workload: Workload,
    sampling: BenchSampling,
    vocab_size: int,
    rng: random.Random,
    prompts: Sequence[list[int]] = (),
) -> list[Lane]:
    """Nothing is cached from earlier rounds: prompts are new and random, or have a new salt."""
    vocabulary = range(vocab_size)
    prefix = rng.choices(vocabulary, k=workload.shared_prefix_tokens)
    salt = rng.randbytes(8).hex()

    def drawn(start: list[int]) -> list[int]:
        return start + rng.choices(vocabulary, k=workload.prompt_tokens - len(start))

    def turn(conversation: int, index: int) -> bytes:
        return build_request(
            prompts[conversation % len(prompts)] if prompts else drawn([] if index else prefix),
            cache_salt=f"{salt}{conversation // len(prompts)}" if prompts else None,
            max_tokens=workload.output_tokens,
            # Past its EOS a real answer repeats itself, which would flatter speculation.
            ignore_eos=not (prompts or sampling.json_schema),
            **asdict(sampling),
            # These are given too, or the checkpoint's own defaults would be measured.
            min_p=0,
            repetition_penalty=1,
        ).SerializeToString()

    requests = [[turn(n, i) for i in range(workload.turns)] for n in range(workload.requests)]
    if workload.rate_per_s is None:
        return [Lane(0.0, requests[lane :: workload.lanes]) for lane in range(workload.lanes)]
    gaps = (rng.expovariate(workload.rate_per_s) for _ in requests[1:])
    arrivals = itertools.accumulate(gaps, initial=0.0)
    return [Lane(at, [request]) for at, request in zip(arrivals, requests, strict=True)]
