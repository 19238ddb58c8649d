"""Masks, biases and forced tokens in CUDA graphs. HEADRACE_TEST_LARGE=1 tries them on a CPU."""

import math
import os
import time
from contextlib import contextmanager

import pytest
import torch

from headrace.wire.plan import Failure, Sampling
from headrace.worker.step.matchers import Matchers
from tests.gpu.cases import VOCAB
from tests.worker.constraints import (
    FREE,
    JSON,
    MOST,
    REGEX,
    allowed,
    assert_valid,
    start,
    tokens,
    under,
)
from tests.worker.devices import HAS_GPU
from tests.worker.engine import random_prompts, reference_logits, reference_model, relative_error

pytestmark = [] if os.environ.get("HEADRACE_TEST_LARGE") else pytest.mark.needs_gpu

BIASED = Sampling(logit_bias=((VOCAB - 1, 100.0),))
MIXED = [
    under(JSON),
    BIASED,
    under(REGEX, 1.0, seed=1, top_k=3, top_p=0.9, repetition_penalty=1.2),
    under(JSON, 1.0, seed=2, logprobs=2),
    Sampling(1.0, seed=3),
]


@pytest.fixture(scope="module", params=[("auto", None), ("auto", "ngram"), ("general", None)])
def engine(request, folder):
    kernels, speculate = request.param
    settings = {"max_running": 40, "kv_blocks": 1000, "block_size": 16, "max_model_len": 512}
    device = "cuda" if HAS_GPU else "cpu"
    return start(folder, device=device, kernels=kernels, speculate=speculate, **settings)


def forget(engine):
    engine.forget(draft_costs=FREE if engine.settings.speculate else None)


@contextmanager
def nothing_compiles(monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw))
    yield
    assert not compiled


@pytest.mark.parametrize("rows", [1, 3])
def test_the_likeliest_allowed_token_is_drawn(engine, folder, rows, monkeypatch):
    monkeypatch.setattr(engine, "keep_logits", True)
    forget(engine)
    prompts = random_prompts([70, 5, 300][:rows], VOCAB)
    answers = engine.generate(prompts, MOST, under(JSON), every=2)
    assert_valid(answers, [under(JSON)] * rows)
    assert engine.scheduler.load().accepted_tokens > 15 * rows
    device = engine.settings.device
    models = [reference_model(folder, dtype).to(device) for dtype in (torch.float32, "auto")]
    for prompt, answer in zip(prompts, answers, strict=True):
        exact, theirs = (reference_logits(each, prompt, answer.tokens) for each in models)
        ours = torch.stack(answer.logits)
        assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)
        masked = ours.where(allowed(JSON, answer.tokens, VOCAB), -math.inf)
        # The step's own head may differ from this one by a padded batch's rounding.
        assert (masked.amax(dim=1) - masked[range(len(masked)), answer.tokens]).max() < 0.02


@pytest.mark.parametrize("samplings", [MIXED[2:4], MIXED * 7], ids=["drafts", "35 rows"])
def test_a_late_device_gets_the_same_masks_from_graphs_alone(engine, samplings, monkeypatch):
    """The host must neither read a token early nor refill masks that are still to be copied."""
    prompts = random_prompts([9] * len(samplings), VOCAB)
    graphs, runs = engine.runner.forward.graphs, []

    def run(launch, *shape, real=graphs.run):
        assert graphs.has(launch, *shape)
        real(launch, *shape)
        if runs and HAS_GPU:
            torch.cuda._sleep(3_000_000)

    monkeypatch.setattr(graphs, "run", run)
    with nothing_compiles(monkeypatch):
        for _ in range(2):
            forget(engine)
            runs.append(engine.generate(prompts, MOST, samplings, every=1))
    assert_valid(runs[0], samplings)
    assert tokens(runs[0]) == tokens(runs[1])
    for answer, sampling in zip(runs[0], samplings, strict=True):
        assert (set(answer.tokens) == {VOCAB - 1}) == (sampling is BIASED)


def test_a_late_host_holds_the_draws_back(engine, monkeypatch):
    def fill(*arguments, real=Matchers.fill):
        time.sleep(0.005)
        return real(*arguments)

    samplings, runs = MIXED * 2, []
    for _ in range(2):
        forget(engine)
        runs.append(engine.generate(random_prompts([9] * 10, VOCAB), MOST, samplings, every=1))
        monkeypatch.setattr(Matchers, "fill", fill)
    assert_valid(runs[1], samplings)
    assert tokens(runs[0]) == tokens(runs[1])


def test_a_grammar_with_no_token_left_fails_alone(engine):
    forget(engine)
    samplings = [under('start: "xy"', 1.0, top_p=0.5, min_tokens=3), under(JSON)]
    failed, other = engine.generate([[1], [2]], MOST, samplings)
    assert failed.failed is Failure.NO_TOKEN and len(failed.tokens) == 2
    assert_valid([other], samplings[1:])
