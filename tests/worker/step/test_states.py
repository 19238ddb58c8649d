"""Hybrids give transformers' logits over 2,000 tokens, whatever their states go through."""

from functools import cache

import pytest
import torch

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Sampling
from tests.checkpoints import HYBRIDS, tiny_variant
from tests.scheduler.driving import submit
from tests.worker.engine import Engine, random_prompts, reference_model, relative_error

LONG, OTHER, SHORT = random_prompts([2000, 300, 30], 320)
REPEATING = Sampling(presence_penalty=-2, frequency_penalty=-0.02)  # some drafts hold, not all
SETTINGS = {"keep_logits": True, "max_running": 4, "max_batch_tokens": 512, "kv_blocks": 300}


class Case:
    def __init__(self, folder):
        model = reference_model(folder)
        self._reference = cache(lambda ids: model(torch.tensor([ids])).logits[0])
        self.engine = Engine(folder, speculate="ngram", kv_offload_gib=0.002, **SETTINGS)

    def restart(self, **capacity):
        self.engine.forget(**{"draft_costs": None} | capacity)

    def check(self, prompts, *arguments, **options):
        answers = self.engine.generate(prompts, *arguments, **options)
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = self._reference((*prompt, *answer.tokens[:-1]))
            assert len(answer.logits) == len(answer.tokens)
            assert max(map(relative_error, answer.logits, logits[len(prompt) - 1 :])) < 1e-4
            if answer.prompt_logprobs:
                expected = logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
                assert answer.prompt_logprobs == pytest.approx(expected.tolist(), abs=2e-4)
        return answers

    @property
    def load(self):
        return self.engine.scheduler.load()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return cache(lambda name: Case(tiny_variant(tmp_path_factory.mktemp(name), name)))


@pytest.fixture
def case(cases):
    """The families differ in their ffn and their tensors' order, and not in their states."""
    cases("qwen3.5").restart()
    return cases("qwen3.5")


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_position_in_a_mixed_batch(cases, name):
    cases(name).restart(max_batch_tokens=211)
    answers = cases(name).check([SHORT, LONG, OTHER], 14, Sampling(prompt_logprobs=True), every=1)
    assert len(answers[1].prompt_logprobs) == len(LONG) - 1


@pytest.mark.parametrize(("tokens", "length"), [(1, 20), (2, 40), (3, 40), (5, 80), (63, 2000)])
def test_chunks_of_any_size(case, tokens, length):
    """The first three are shorter than the convolution."""
    case.restart(max_batch_tokens=tokens, max_running=1)
    case.check([LONG[:length]], 2, Sampling(prompt_logprobs=True))


def test_a_hit_at_each_kind_of_snapshot(case):
    def cached(prompt):
        return case.check([prompt], 2)[0].cached_tokens

    (first,) = case.check([LONG[:1900]], 30)
    assert cached(LONG[:1900] + first.tokens + SHORT) == 1920  # near the answer's end
    assert cached(LONG[:1898] + SHORT) == 1888  # near the prompt's end
    assert cached(LONG[:700] + SHORT) == 0  # the KV is there, and now gets its snapshot
    assert cached(LONG[:700] + OTHER) == 688
    assert case.load.snapshot_missed_tokens == 688


def test_a_hit_at_a_waypoint(case):
    case.restart(max_batch_tokens=500, max_running=1)
    case.check([LONG[:100]], 1)  # so that no chunk of the next ends there
    case.check([LONG[:1300]], 1)
    assert case.check([LONG[:1100] + SHORT], 2)[0].cached_tokens == 1024


@pytest.mark.parametrize(("tokens", "blocks"), [(40, 129), (512, 131)], ids=["prompt", "answer"])
def test_preemption(case, tokens, blocks):
    case.restart(kv_blocks=blocks, state_slots=4, max_batch_tokens=tokens)
    case.check([SHORT, LONG], 40)
    assert case.load.preemptions > 0


def test_a_snapshot_comes_back_from_the_host(case):
    case.restart(kv_blocks=130, state_slots=3)
    case.check([LONG], 2)
    case.engine.generate(random_prompts([100, 100, 100, 600], 320, seed=1), 1, every=9)
    case.engine.runner.forward.pools.states.fill_(255)
    assert case.check([LONG], 2)[0].cached_tokens == 1984
    assert case.load.host_hit_tokens > 0


@pytest.mark.parametrize(("steps", "cached"), [(3, 1024), (6, 1984)], ids=["prompt", "answer"])
def test_a_cancelled_request_leaves_sound_snapshots_and_slots(case, steps, cached):
    scheduler, runner = case.engine.scheduler, case.engine.runner
    scheduler.add(submit(1000, LONG))
    pending = [runner.run(scheduler.plan())]
    for _ in range(steps - 1):
        pending.append(runner.run(scheduler.plan()))
        scheduler.commit(pending.pop(0)())
    scheduler.abort(1000)
    scheduler.commit(pending.pop()())
    assert case.load.state_usage == 0
    assert [each.cached_tokens for each in case.check([SHORT, LONG], 2)] == [0, cached]


def test_rejected_drafts_reach_neither_a_state_nor_a_snapshot(case):
    case.restart(draft_costs=DraftCosts(0, 0, 0, 0))
    first, _ = case.check([LONG[:1940], SHORT], 60, REPEATING)
    assert 10 < case.load.accepted_tokens < case.load.draft_tokens - 10
    assert case.check([LONG[:1940] + first.tokens], 2)[0].cached_tokens == 1984
