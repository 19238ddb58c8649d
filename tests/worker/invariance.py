"""What `--deterministic` promises, as checks of an engine on any device."""

import torch

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Sampling
from tests.worker.engine import random_prompts

SAMPLINGS = [
    Sampling(logprobs=2),
    Sampling(1.0, seed=1, logprobs=1),
    Sampling(0.8, top_k=9, top_p=0.9, seed=2, logprobs=2),
    Sampling(1.0, seed=3, repetition_penalty=1.2, logprobs=1),
    Sampling(presence_penalty=-3, frequency_penalty=-3, logprobs=1),  # so drafts hold
]
_NO_DRAFTS, _ALL_DRAFTS = DraftCosts(9, 9, 9, 9), DraftCosts(0, 0, 0, 0)


class Requests:
    """Each is first answered alone, whole, without drafts and from an empty cache."""

    def __init__(self, engine, lengths, max_tokens):
        self.engine, self.max_tokens = engine, max_tokens
        self.prompts = random_prompts(lengths, engine.capacity.vocab_size)
        self.samplings = [SAMPLINGS[index % len(SAMPLINGS)] for index in range(len(lengths))]
        self.alone = []
        for prompt, sampling in zip(self.prompts, self.samplings, strict=True):
            self._forget()
            self.alone += engine.generate([prompt], max_tokens, sampling)
        assert all(len(each.logprobs) == max_tokens for each in self.alone)

    def check_together(self, every=0, **capacity):
        self._forget(**capacity)
        return self._check(every)

    def check_cached(self):
        self.check_together()
        assert any(each.cached_tokens for each in self._check())

    def check_restored(self, kv_blocks):
        self.check_together(kv_blocks=kv_blocks)
        self._check()
        assert self.engine.scheduler.load().host_hit_tokens

    def check_preempted(self, kv_blocks):
        self.check_together(kv_blocks=kv_blocks)
        assert self.engine.scheduler.load().preemptions

    def check_with_drafts(self, some_hold=True):
        self.check_together(draft_costs=_ALL_DRAFTS)
        load = self.engine.scheduler.load()
        assert int(some_hold) <= load.accepted_tokens < load.draft_tokens

    def check_scores(self, **capacity):
        """Each answer is scored in one pass, as a trainer would have it."""
        self._forget(**capacity)
        texts = [each + own.tokens for each, own in zip(self.prompts, self.alone, strict=True)]
        asked = [Sampling(prompt_logprobs=True, first_scored=len(each)) for each in self.prompts]
        for scores, own in zip(self.engine.generate(texts, 1, asked), self.alone, strict=True):
            made = [(each.chosen, each.top_ids[0], each.top_values[0]) for each in own.logprobs]
            assert [*map(tuple, scores.scored)] == made

    def _check(self, every=0):
        answers = self.engine.generate(self.prompts, self.max_tokens, self.samplings, every=every)
        for answer, alone in zip(answers, self.alone, strict=True):
            assert (answer.tokens, answer.logprobs) == (alone.tokens, alone.logprobs)
            assert torch.equal(torch.stack(answer.logits), torch.stack(alone.logits))
        return answers

    def _forget(self, **capacity):
        drafts = {"draft_costs": _NO_DRAFTS} if self.engine.settings.speculate else {}
        self.engine.forget(**drafts | capacity)
