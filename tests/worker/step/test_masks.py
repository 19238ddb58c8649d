"""Grammars and biases through the scheduler and the runner, beside transformers and llguidance."""

import math
import threading

import pytest
import torch

from headrace.wire.plan import Failure, Sampling
from headrace.worker.step.matchers import Matchers
from tests.checkpoints import tiny_checkpoint
from tests.worker.constraints import (
    EOS,
    EXPLOSIVE,
    FREE,
    JSON,
    LIMITED,
    MOST,
    PROMPTS,
    REGEX,
    SIZE,
    allowed,
    assert_valid,
    one_by_one,
    start,
    text_of,
    tokenizer,
    tokens,
    under,
)
from tests.worker.engine import reference_logits, reference_model

MIXED = [
    under(JSON),
    under(REGEX, 1.0, seed=1, top_k=3, repetition_penalty=1.2),
    Sampling(1.0, seed=2),
    under(JSON, 2.0, seed=3, top_p=0.9, logprobs=2),
    under(LIMITED, 1.0, seed=4),
]


@pytest.fixture(scope="module")
def started(tiny_folder):
    return start(tiny_folder)


@pytest.fixture
def engine(started):
    started.forget()
    return started


@pytest.fixture(scope="module")
def model(tiny_folder):
    return reference_model(tiny_folder)


@pytest.fixture(scope="module")
def expected(started):
    return one_by_one(started, PROMPTS, MIXED)


def test_the_likeliest_allowed_token_is_drawn_and_logprobs_are_the_models_own(engine, model):
    """A top-k of 1 would leave no token if it came before the mask."""
    samplings = [under(JSON, logprobs=3), under(REGEX, 5.0, top_k=1, logprobs=3)]
    answers = engine.generate(PROMPTS[:2], MOST, samplings)
    assert_valid(answers, samplings)
    for prompt, sampling, answer in zip(PROMPTS, samplings, answers, strict=False):
        exact = reference_logits(model, prompt, answer.tokens).log_softmax(dim=1)
        masked = exact.where(allowed(sampling.grammar, answer.tokens, 320), -math.inf)
        assert answer.tokens == masked.argmax(dim=1).tolist() != exact.argmax(dim=1).tolist()
        assert [each.top_ids for each in answer.logprobs] == exact.topk(3).indices.tolist()
        chosen = [each.chosen for each in answer.logprobs]
        assert chosen == pytest.approx(masked.amax(dim=1).tolist(), abs=1e-4)


def test_a_bias_moves_the_draw_and_not_the_logprobs(engine, model):
    biases = torch.zeros(320).index_fill(0, torch.arange(0, 320, 2), -100.0)
    biases[319] = 1.5
    sampling = Sampling(logit_bias=tuple(enumerate(biases.tolist())), logprobs=0)
    (answer,) = engine.generate(PROMPTS[2:3], 20, sampling)
    exact = reference_logits(model, PROMPTS[2], answer.tokens).log_softmax(dim=1)
    assert answer.tokens == (exact + biases).argmax(dim=1).tolist()
    chosen = exact[range(20), answer.tokens].tolist()
    assert [each.chosen for each in answer.logprobs] == pytest.approx(chosen, abs=1e-4)


def test_no_bias_lifts_a_mask_and_no_grammar_allows_the_heads_padding(engine):
    tempting = tuple((token, 100.0) for token in (5, SIZE, 287, 288, 319))
    (answer,) = engine.generate(PROMPTS[:1], 9, under("start: <[^5]>+", logit_bias=tempting))
    assert len(answer.tokens) == 9 and 5 not in answer.tokens and max(answer.tokens) < SIZE


def test_a_head_that_is_smaller_than_the_tokenizer(tmp_path):
    small = start(tiny_checkpoint(tmp_path, vocab_size=250, eos_token_id=None))
    samplings = [under("start: /[a-z]+/", 1.0), under('start: "name"')]
    letters, beyond = small.generate([[1], [2]], 9, samplings)
    assert text_of(letters).isalpha() and beyond.failed is Failure.NO_TOKEN


def test_neighbours_overlap_and_rows_that_change_hands_change_nothing(engine, expected):
    engine.forget(max_running=2, max_batch_tokens=8)
    assert tokens(engine.generate(PROMPTS, MOST, MIXED, every=3)) == tokens(expected)


def test_a_second_thread_fills_the_masks_of_steps_that_only_decode(engine, expected, monkeypatch):
    plans, aside = [], []

    def run(plan, real=engine.runner.run):
        plans.append(plan)
        return real(plan)

    def fill(*arguments, real=Matchers.fill):
        aside.append((plans[-1], threading.current_thread() is not threading.main_thread()))
        return real(*arguments)

    monkeypatch.setattr(engine.runner, "run", run)
    monkeypatch.setattr(Matchers, "fill", fill)
    engine.forget(max_batch_tokens=16)
    assert tokens(engine.generate(PROMPTS, MOST, MIXED, every=2)) == tokens(expected)
    for plan, is_aside in aside:
        assert is_aside == (not plan.joins and not plan.slacks and max(plan.counts) == 1)
    assert {is_aside for _, is_aside in aside} == {False, True}


def test_a_preempted_request_goes_on_where_it_was(engine, expected):
    engine.forget(kv_blocks=16)
    assert tokens(engine.generate(PROMPTS, MOST, MIXED)) == tokens(expected)
    assert engine.scheduler.load().preemptions > 2


def test_a_request_goes_on_after_an_overflow_that_was_not_its_own(engine, expected, monkeypatch):
    forward, steps = engine.runner.forward, iter(range(1000))

    def launch(*arguments, real=forward.launch, **options):
        real(*arguments, **options)
        if next(steps) == 7:
            forward.hidden[:] = math.nan

    monkeypatch.setattr(forward, "launch", launch)
    assert tokens(engine.generate(PROMPTS, MOST, MIXED)) == tokens(expected)
    assert next(steps) > 7


@pytest.mark.parametrize(
    ("sampling", "text", "failure"),
    [
        (under('start: "x" again\nagain: again "y"'), "x", Failure.NO_TOKEN),
        (under('start: "xy"', min_tokens=3), "xy", Failure.NO_TOKEN),
        (under(EXPLOSIVE), "!", Failure.GRAMMAR_LIMIT),
    ],
    ids=["dead end", "min_tokens", "limit"],
)
def test_a_grammar_that_cannot_go_on_fails_alone(engine, expected, sampling, text, failure):
    failed, other = engine.generate([[3], PROMPTS[0]], MOST, [sampling, MIXED[0]])
    assert failed.failed is failure and not set(failed.tokens) & set(EOS)
    assert text_of(failed).rstrip("?") == text and other.tokens == expected[0].tokens
    assert engine.scheduler.load().kv_usage == 0


def test_min_tokens_makes_an_answer_go_on_where_its_grammar_lets_it(engine):
    eager = under("start: /z+/", min_tokens=5, logit_bias=((EOS[1], 100.0),))
    (answer,) = engine.generate(PROMPTS[:1], MOST, eager)
    assert answer.tokens == [*tokenizer().tokenize_str("zzzzz"), EOS[1]]


def test_without_stop_ids_an_answer_is_padded_with_eos_even_if_it_is_preempted(engine):
    engine.forget(kv_blocks=4)
    answers = engine.generate([[1], [2]], 30, under("start: /xyz*/", 9.0, stop_ids=()))
    assert engine.scheduler.load().preemptions > 0
    for answer in answers:
        end = len(text_of(answer))
        assert len(answer.tokens) == 30 > end + 9 and set(answer.tokens[end:]) == set(EOS)


def test_a_batch_without_a_grammar_neither_waits_nor_masks(engine, monkeypatch):
    engine.generate(PROMPTS[:1], 3, MIXED[0])
    engine.forget()
    monkeypatch.setattr(engine.runner.forward.device, "mark", None)
    monkeypatch.setattr(engine.runner.forward.decoder.ops, "mask", None)
    assert [len(each.tokens) for each in engine.generate(PROMPTS, 5)] == [5] * 5
    assert engine.scheduler.load().draft_tokens == 0


@pytest.mark.parametrize("source", ["ngram", "model"])
def test_drafts_change_nothing(tiny_folder, expected, source, monkeypatch):
    monkeypatch.setattr("headrace.scheduler.speculation.MAX_FORCED_ROWS", 0)
    engine = start(tiny_folder, speculate=source if source == "ngram" else str(tiny_folder))
    engine.forget(draft_costs=FREE, kv_blocks=24)
    answers = engine.generate(PROMPTS, MOST, MIXED, every=2)
    assert tokens(answers) == tokens(expected)
    ours, theirs = ([each.chosen for each in both[3].logprobs] for both in (answers, expected))
    assert ours == pytest.approx(theirs, abs=1e-4)
    engine.forget(draft_costs=FREE)  # so that only drafts under a grammar are counted
    assert tokens(engine.generate(PROMPTS[:2], MOST, MIXED[:2])) == tokens(expected[:2])
    assert tokens(engine.generate(PROMPTS[4:], MOST, MIXED[4:])) == tokens(expected[4:])
    load = engine.scheduler.load()
    assert 0 < load.accepted_tokens < load.draft_tokens
