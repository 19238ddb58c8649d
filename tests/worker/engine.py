"""The real scheduler core and the real runner in one process."""

import random
import time
from array import array
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from msgspec.structs import replace

from headrace.scheduler.core import Scheduler
from headrace.wire.messages import Submit
from headrace.wire.plan import TOKEN_TYPECODE, Failure, Sampling
from headrace.wire.settings import EngineSettings
from headrace.worker.start.startup import start


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    scored: list | None = None
    embedding: torch.Tensor | None = None
    cached_tokens: int = 0
    failed: Failure | None = None
    logits: list = field(default_factory=list)  # one row for each token, if the engine keeps them


class Engine:
    def __init__(
        self,
        folder,
        device="cpu",
        keep_logits=False,
        rank=0,
        rendezvous="",
        vocabulary=None,
        **settings,
    ):
        self.settings = EngineSettings(device=device, **settings)
        self.runner, self.capacity = start(folder, self.settings, rank, rendezvous)
        if vocabulary:
            self.runner.sampler.masks.load(vocabulary)
        self.keep_logits = keep_logits
        self.forget()

    @property
    def pool(self):
        (pool,) = self.pools
        return pool

    @property
    def pools(self):
        return [pool for pools in self.runner.forward.pools.by_cache for pool in pools]

    @property
    def attention(self):
        (attention,) = self.runner.forward.decoder.mixers.values()
        return attention

    def forget(self, kv_blocks=None, state_slots=None, **capacity):
        """Empties the prefix cache. The arguments may shrink what the scheduler believes it has.

        `kv_blocks` is one limit for all caches, or a list.
        """
        caches = self.capacity.caches
        if kv_blocks:
            limits = kv_blocks if isinstance(kv_blocks, list) else [kv_blocks] * len(caches)
            pairs = zip(caches, limits, strict=True)
            caches = tuple(replace(each, blocks=min(each.blocks, most)) for each, most in pairs)
        if state_slots:
            assert state_slots <= self.capacity.states.blocks
            capacity["states"] = replace(self.capacity.states, blocks=state_slots)
        if not self.settings.max_step_ms:  # so that no test's batches depend on a timing
            capacity.setdefault("step_costs", None)
        believed = replace(self.capacity, caches=caches, **capacity)
        self.scheduler = Scheduler(
            believed, prefix_cache=self.settings.prefix_cache, max_step_ms=self.settings.max_step_ms
        )
        self.next_id = 0
        if host_pool := self.runner.host_pool:  # the new scheduler numbers its transfers from 1
            while host_pool.transfers_done() < host_pool._started:
                time.sleep(0.001)
            host_pool._started = host_pool._done = 0

    def generate(self, prompts, max_tokens, sampling=None, depth=2, every=0, adapters=None):
        """`sampling` is one for all or a list. Request i arrives at step i * every."""
        samplings = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
        answers, arrivals = {}, deque()
        for prompt, each in zip(prompts, samplings, strict=True):
            self.next_id += 1
            answers[self.next_id] = Answer()
            packed = array(TOKEN_TYPECODE, prompt).tobytes()
            arrivals.append(Submit(self.next_id, packed, max_tokens, each or Sampling()))
        for submit, adapter in zip(arrivals, adapters or (), strict=False):
            submit.adapter = adapter
        in_flight, step = deque(), 0
        while arrivals or in_flight or not self.scheduler.idle:
            while arrivals and (len(prompts) - len(arrivals)) * every <= step:
                self.scheduler.add(arrivals.popleft())
            step += 1
            while len(in_flight) < depth and (plan := self.scheduler.plan()):
                in_flight.append((self.runner.run(plan), self._logits(plan)))
            if in_flight:
                self._commit(*in_flight.popleft(), answers)
        return list(answers.values())

    def _logits(self, plan):
        if not (self.keep_logits and any(plan.samples)):
            return None
        last = torch.tensor(plan.counts).cumsum(0)[torch.tensor(plan.samples)] - 1
        width = 1 + (self.runner.speculator._last_drafts if plan.slacks else 0)
        if width > 1:
            last = torch.arange(len(last) * width)
        forward = self.runner.forward
        return forward.decoder.logits(forward.hidden[last]).cpu().split(width)

    def _commit(self, pending, logits, answers):
        samplers = self.scheduler._in_flight[0].samplers
        events = self.scheduler.commit(pending())
        counts = dict(zip(events.ids, events.counts, strict=True))
        if logits is not None:
            for request, rows in zip(samplers, logits, strict=True):
                answers[request.id].logits += rows[: counts.get(request.id, 0)]
        for request, failure in events.failed.items():
            answers[request].failed = failure
        for request, cached in events.started.items():
            answers[request].cached_tokens = cached
        for request, values in events.prompt_logprobs.items():
            answers[request].scored = values
            answers[request].prompt_logprobs = [each.logprob for each in values]
        for request, packed in events.embeddings.items():
            answers[request].embedding = torch.tensor(array("f", packed))
        owners = [answers[request] for request, count in counts.items() for _ in range(count)]
        for answer, token in zip(owners, events.tokens, strict=True):
            answer.tokens.append(token)
        for index, logprobs in events.logprobs.items():
            owners[index].logprobs.append(logprobs)


def random_prompts(lengths, vocab_size, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(vocab_size), k=length) for length in lengths]


def reference_model(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def reference_logits(model, prompt, output):
    """transformers' logits for each token of `output`, given all that came before it."""
    ids = torch.tensor([prompt + output[:-1]], device=model.device)
    return model(ids, logits_to_keep=len(output)).logits[0].float().cpu()


@contextmanager
def kv_in_fp8():
    """Makes transformers round keys and values as an FP8 pool does."""
    from transformers.cache_utils import Cache

    def update(cache, keys, values, *rest, original=Cache.update, **options):
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return original(cache, *rounded, *rest, **options)

    with patch.object(Cache, "update", update):
        yield


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
