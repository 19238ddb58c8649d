"""The shapes of load, and the requests that make one round of each."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from headrace.client import build_request

# An open loop lasts about this long, unless it is given a number of requests.
OPEN_LOOP_S = 10
_TRAFFIC_S = 15


class Spread(Struct, frozen=True):
    """Lengths are lognormal around their median, and cut to a range."""

    sigma: float
    least: int
    most: int

    def draw(self, median: int, rng: random.Random) -> int:
        return min(
            max(int(rng.lognormvariate(math.log(median), self.sigma)), self.least), self.most
        )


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
    # With these, `prompt_tokens` and `output_tokens` are medians.
    prompt_spread: Spread | None = None
    output_spread: Spread | None = None

    @property
    def lanes(self) -> int:
        """The most requests that can be open at once."""
        return self.streams or self.requests

    @property
    def is_one_batch(self) -> bool:
        return self.streams == self.requests and self.turns == 1 and not self.prompt_file

    @property
    def longest_sequence(self) -> int:
        prompt = self.prompt_spread.most if self.prompt_spread else self.prompt_tokens
        output = self.output_spread.most if self.output_spread else self.output_tokens
        return self.turns * (prompt + output)

    def at_rate(self, rate_per_s: float) -> "Workload":
        """This open loop at another rate, for the same time."""
        assert self.rate_per_s
        requests = max(1, round(self.requests * rate_per_s / self.rate_per_s))
        return replace(self, rate_per_s=rate_per_s, requests=requests)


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
WORKLOADS["P"] = Workload(
    name="P",
    about="chat traffic",
    prompt_tokens=700,
    prompt_spread=Spread(sigma=1.0, least=32, most=8192),
    output_tokens=200,
    output_spread=Spread(sigma=0.7, least=16, most=1024),
    rate_per_s=16,
    requests=16 * _TRAFFIC_S,
)


class BenchSampling(Struct, frozen=True, kw_only=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    logprobs: int | None = None
    json_schema: str | None = None  # with one, answers may end early
    models: list[str] = []  # adapters, which conversations take in turn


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
    seed: int = 0,
) -> list[Lane]:
    """Nothing is cached from earlier rounds: prompts are new and random, or have a new salt.

    Lengths and arrivals depend on `seed` alone, so that servers and rates meet the same traffic.
    """
    lengths, gaps = random.Random(f"lengths {seed}"), random.Random(f"gaps {seed}")
    vocabulary = range(vocab_size)
    prefix = rng.choices(vocabulary, k=workload.shared_prefix_tokens)
    salt, options = rng.randbytes(8).hex(), asdict(sampling)
    models = options.pop("models") or [None]

    def length(median: int, spread: Spread | None) -> int:
        return spread.draw(median, lengths) if spread else median

    def drawn(start: list[int]) -> list[int]:
        count = length(workload.prompt_tokens, workload.prompt_spread)
        return start + rng.choices(vocabulary, k=count - len(start))

    def turn(conversation: int, index: int) -> bytes:
        return build_request(
            prompts[conversation % len(prompts)] if prompts else drawn([] if index else prefix),
            cache_salt=f"{salt}{conversation // len(prompts)}" if prompts else None,
            max_tokens=length(workload.output_tokens, workload.output_spread),
            # Past its EOS a real answer repeats itself, which would flatter speculation.
            ignore_eos=not (prompts or sampling.json_schema),
            model=models[conversation % len(models)],
            **options,
            # These are given too, or the checkpoint's own defaults would be measured.
            min_p=0,
            repetition_penalty=1,
        ).SerializeToString()

    requests = [[turn(n, i) for i in range(workload.turns)] for n in range(workload.requests)]
    if workload.rate_per_s is None:
        return [Lane(0.0, requests[lane :: workload.lanes]) for lane in range(workload.lanes)]
    gaps_s = (gaps.expovariate(workload.rate_per_s) for _ in requests[1:])
    arrivals = itertools.accumulate(gaps_s, initial=0.0)
    return [Lane(at, [request]) for at, request in zip(arrivals, requests, strict=True)]
