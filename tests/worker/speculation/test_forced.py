"""Forced tokens take fewer steps, and change nothing in an answer."""

import math
from functools import partial

import pytest

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Sampling
from tests.checkpoints import tiny_variant
from tests.worker.constraints import (
    EOS,
    FREE,
    JSON,
    LIMITS,
    MOST,
    PROMPTS,
    REGEX,
    allowed,
    one_by_one,
    start,
    text_of,
    tokens,
    under,
    vocabulary,
)
from tests.worker.engine import reference_logits, reference_model
from tests.worker.ranks import TwoRanks

THREE = PROMPTS[:3]
SAMPLINGS = [
    under(JSON, 1.0, seed=1, logprobs=1, presence_penalty=0.5),
    under(JSON),
    under(REGEX, 1.0, seed=2, top_k=3),
]


@pytest.fixture(scope="module")
def started(tiny_folder):
    engine = start(tiny_folder)
    engine.runner.speculator.forced.costs = FREE
    return engine


@pytest.fixture(scope="module")
def expected(started):
    return one_by_one(started, THREE, SAMPLINGS)


@pytest.fixture
def engine(started, expected):
    started.forget()
    return started


def count_steps(engine, monkeypatch):
    """Each step's kind of forward pass, as it is launched."""
    kinds = []

    def prepare(batch, real=engine.attention.prepare):
        kinds.append((batch.kind.value, batch.width))
        real(batch)

    monkeypatch.setattr(engine.attention, "prepare", prepare)
    return kinds


@pytest.mark.parametrize("depth", [1, 2])
def test_the_same_answers_and_logprobs(engine, expected, depth):
    engine.forget(kv_blocks=15)
    answers = engine.generate(THREE, MOST, SAMPLINGS, depth)
    assert tokens(answers) == tokens(expected)
    ours, theirs = ([each.chosen for each in both[0].logprobs] for both in (answers, expected))
    assert ours == pytest.approx(theirs, abs=1e-4)
    load = engine.scheduler.load()
    assert load.accepted_tokens > 40 and load.preemptions > 0


def test_only_steps_with_forced_tokens_are_wider(engine, monkeypatch):
    kinds = count_steps(engine, monkeypatch)
    grammar = 'start: /[3-9]{3}/ "ABCDEFGHIJKL" /[3-9]{4}/'
    (answer,) = engine.generate([PROMPTS[1]], MOST, under(grammar))
    assert text_of(answer)[3:15] == "ABCDEFGHIJKL" and len(answer.tokens) == 20
    # A takes a step of its own. Then come B to I, J to L and a digit, and a step that settles.
    speculative = [("speculative", width) for width in (8, 5, 1)]
    assert kinds[1:7] == [("decode", 1)] * 3 + speculative
    assert set(kinds[7:]) == {("decode", 1)} and len(kinds) <= 11


def test_what_an_earlier_request_left_in_the_row_is_no_draft(engine):
    """Its masks would be wasted work. Here the same answer lies there, so it would be accepted."""
    sampling, accepted = under('start: "ABCD" /[3-9]{4}/'), []
    for _ in range(2):
        engine.forget()
        engine.generate([PROMPTS[1]], MOST, sampling)
        accepted.append(engine.scheduler.load().accepted_tokens)
    assert accepted == [3, 3]


def test_a_request_without_a_grammar_never_waits_for_anothers_drafts(engine, monkeypatch):
    kinds = count_steps(engine, monkeypatch)
    engine.generate(THREE[:2], 20, [Sampling(), under(JSON)])
    assert len(kinds) == 20 and engine.scheduler.load().draft_tokens == 0


def test_max_tokens_and_stop_ids_hold_inside_forced_tokens(engine):
    grammar, stop = 'start: "ABCDEFGHIJKL"', ord("E") - ord("!")
    cut, stopped = engine.generate(THREE[:2], 7, [under(grammar), under(grammar, stop_ids=(stop,))])
    assert [text_of(cut), text_of(stopped)] == ["ABCDEFG", "ABCDE"]
    assert engine.scheduler.load().accepted_tokens > 0


def test_the_end_token_that_fills_the_drafts_ends_an_answer_only_where_it_may(engine):
    """The first row widens the step. The others would like to end wherever their grammar can."""
    eager = partial(under, 'start: "ABC"+', logit_bias=((EOS[0], 100.0),))
    padded = eager(stop_ids=(), presence_penalty=200.0)  # only a mask makes it end a second time
    samplings = [under('start: "ABCDEFGHIJKL"'), eager(), eager(min_tokens=4), padded]
    answers = engine.generate([PROMPTS[1]] * 4, 8, samplings)
    assert [*map(text_of, answers)] == ["ABCDEFGH", "ABC", "ABCABC", "ABC"]
    assert [sum(token in EOS for token in each.tokens) for each in answers] == [0, 1, 1, 5]
    assert engine.scheduler.load().accepted_tokens > 10


def test_attention_that_needs_positions_on_the_host(engine, expected, monkeypatch):
    monkeypatch.setattr(engine.attention, "follows_places", False)
    assert tokens(engine.generate(THREE[1:], MOST, SAMPLINGS[1:])) == tokens(expected[1:])
    assert engine.scheduler.load().accepted_tokens > 20


def test_they_take_the_place_of_ngrams(tiny_folder, expected):
    engine = start(tiny_folder, speculate="ngram")
    engine.forget(draft_costs=FREE)
    assert tokens(engine.generate(THREE[1:2], MOST, SAMPLINGS[1:2])) == tokens(expected[1:2])
    assert engine.scheduler.load().accepted_tokens > 20


@pytest.mark.parametrize(("prior", "forced"), [(0.1, True), (1.0, False)])
def test_they_take_a_models_place_only_if_they_promise_more(tiny_folder, prior, forced):
    """Three drafts are forced. The model drafts for itself, but does not see the masks."""
    engine = start(tiny_folder, speculate=str(tiny_folder))
    engine.runner.speculator.forced.costs = FREE
    engine.forget(draft_costs=DraftCosts(0, 0, 0, 0, prior=prior, offers_lookup=True))
    results, run = [], engine.runner.run
    engine.runner.run = lambda plan: results.append(run(plan)) or results[-1]
    (answer,) = engine.generate(THREE[1:2], 4, under('start: "ABCD" /[a-z]{9}/'))
    assert len(answer.tokens) == 4 and bool(results[1]().forced_drafts) == forced


def test_a_draft_model_catches_up_with_them(tiny_folder):
    """The model drafts for itself, so both pools must hold the same KV."""
    engine = start(tiny_folder, speculate=str(tiny_folder))
    sampling = under('start: "ABCDEFGHIJK" <[0-267]>{30}')
    (expected,) = one_by_one(engine, THREE[1:2], [sampling])
    engine.forget(draft_costs=FREE)
    (answer,) = engine.generate(THREE[1:2], MOST, sampling)
    assert answer.tokens == expected.tokens
    served, draft = engine.runner.forward, engine.runner.speculator.drafter.forward
    blocks = [*served.tables._blocks[0][0][:4]]
    ours, theirs = (each.pools.by_cache[0][0][:, blocks] for each in (served, draft))
    assert (ours - theirs).abs().max() < 1e-4


def test_with_recurrent_states(tmp_path):
    """The answer crosses a snapshot's place, where accepted drafts must stop."""
    engine = start(folder := tiny_variant(tmp_path, "qwen3.5"))
    (answer,) = engine.generate(THREE[2:], MOST, under(JSON))
    exact = reference_logits(reference_model(folder), THREE[2], answer.tokens)
    masked = exact.where(allowed(JSON, answer.tokens, 320), -math.inf)
    assert answer.tokens == masked.argmax(dim=1).tolist() and answer.tokens[-1] in EOS
    assert len(THREE[2] + answer.tokens) > 64 and engine.scheduler.load().accepted_tokens > 20


@pytest.mark.slow
def test_two_ranks_make_the_same_masks_and_steps(tiny_folder, expected):
    with TwoRanks() as ranks:
        settings = LIMITS | {"vocabulary": vocabulary()}
        outcomes = ranks.generate(tiny_folder, THREE[:2], MOST, SAMPLINGS[:2], **settings)
    for answers, load, _ in outcomes:
        assert tokens(answers) == tokens(expected[:2]) and load.accepted_tokens > 20
