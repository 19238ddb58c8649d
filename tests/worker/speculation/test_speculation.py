"""Speculation changes how many steps an answer takes, and nothing in the answer."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from headrace.scheduler.acceptance import Acceptance
from headrace.wire.drafts import DraftCosts
from headrace.wire.errors import StartupError
from headrace.wire.plan import Sampling
from tests.checkpoints import edit_tensors, real_checkpoint, tiny_checkpoint, tiny_variant
from tests.worker.engine import Engine, random_prompts, reference_logits, reference_model

VOCAB = 12  # so few that a random model's drafts are often right
LIMITS = {"max_running": 6, "kv_blocks": 64, "block_size": 8, "max_model_len": 100}
FREE = DraftCosts(0, 0, 0, 0)  # the scheduler then drafts all that it can
PROMPTS = random_prompts([1, 7, 30, 16], VOCAB)
SAMPLINGS = {
    "greedy": Sampling(),
    "sampled": Sampling(0.7, seed=5),
    "filtered": Sampling(1.0, top_k=3, top_p=0.8, seed=6),
    "penalties": Sampling(repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.05),
    "stops": Sampling(0.5, seed=7, min_tokens=9, stop_ids=(2, 3, 5)),
    "logprobs": Sampling(logprobs=2, prompt_logprobs=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=VOCAB, eos_token_id=None)


@pytest.fixture(scope="module")
def similar(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("similar") / "model")
    head = load_file(copy / "model.safetensors")["lm_head.weight"]
    noise = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    edit_tensors(copy, **{"lm_head.weight": head + 0.04 * noise})
    return copy


@pytest.fixture(scope="module")
def plain(folder):
    return Engine(folder, **LIMITS)


@pytest.fixture(scope="module", params=["ngram", "model"])
def started(request, folder, similar):
    return Engine(folder, speculate="ngram" if request.param == "ngram" else str(similar), **LIMITS)


@pytest.fixture
def engine(started):
    started.forget(draft_costs=FREE)
    return started


def assert_same(answers, expected):
    for ours, theirs in zip(answers, expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-4)
        for one, other in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert one.top_ids == other.top_ids
            assert one.chosen == pytest.approx(other.chosen, abs=1e-4)


def assert_some_drafts_held(engine):
    load = engine.scheduler.load()
    assert 0 < load.accepted_tokens < load.draft_tokens


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", SAMPLINGS)
def test_the_same_answers(engine, plain, name, depth):
    answers = engine.generate(PROMPTS, 45, SAMPLINGS[name], depth, every=4)
    assert_same(answers, plain.generate(PROMPTS, 45, SAMPLINGS[name]))
    assert_some_drafts_held(engine)


def watch(engine, monkeypatch):
    """The plans that it runs from now on."""
    plans, run = [], engine.runner.run
    monkeypatch.setattr(engine.runner, "run", lambda plan: plans.append(plan) or run(plan))
    return plans


def test_padded_steps_between_the_chunks_of_prompts(tmp_path, monkeypatch):
    folder = tiny_variant(tmp_path, "qwen3.5", vocab_size=VOCAB, eos_token_id=None)
    engine = Engine(folder, speculate="ngram", **LIMITS | {"max_running": 12, "kv_blocks": 128})
    prompts = random_prompts([3] * 10 + [60], VOCAB)
    samplings = [Sampling(0.2, seed=n, logprobs=1) for n in range(len(prompts))]
    engine.forget(draft_costs=None)
    expected = engine.generate(prompts, 22, samplings)

    engine.forget(draft_costs=FREE, max_batch_tokens=36)
    monkeypatch.setattr(Acceptance, "expected_tokens", lambda self, drafts, _: 1.0 + drafts)
    plans = watch(engine, monkeypatch)
    assert_same(engine.generate(prompts, 22, samplings, every=1), expected)
    assert_some_drafts_held(engine)
    assert {9, 10, 11} & {len(plan.rows) for plan in plans if plan.drafts}
    assert any(not all(chunk.samples) and after.drafts for chunk, after in pairwise(plans))


def test_ngrams_take_a_models_place_while_they_promise_more(folder, tmp_path, plain, monkeypatch):
    stranger = tiny_checkpoint(tmp_path, vocab_size=VOCAB, num_hidden_layers=1)
    engine = Engine(folder, speculate=str(stranger), **LIMITS)
    engine.forget(draft_costs=DraftCosts(0, 0, 0, 0, offers_lookup=True))
    plans = watch(engine, monkeypatch)
    repeating = Sampling(1.0, seed=1, logit_bias=((4, 30.0),))  # the draft model sees no bias
    assert_same(*(each.generate(PROMPTS[2:3], 60, repeating) for each in (engine, plain)))
    sources = [plan.lookup for plan in plans if plan.drafts]
    assert not sources[0] and all(sources[-4:])
    assert engine.scheduler.load().accepted_tokens > 35


def test_preempted_and_up_to_the_last_position(engine, plain):
    engine.forget(draft_costs=FREE, kv_blocks=16)
    samplings = [*SAMPLINGS.values()][:4]
    assert_same(engine.generate(PROMPTS, 70, samplings), plain.generate(PROMPTS, 70, samplings))
    assert engine.scheduler.load().preemptions > 0
    assert_some_drafts_held(engine)


def test_attention_that_needs_positions_on_the_host(engine, plain, monkeypatch):
    def prepare(batch, real=engine.attention.prepare):
        assert not np.any(batch.slack)
        real(batch)

    monkeypatch.setattr(engine.attention, "follows_places", False)
    monkeypatch.setattr(engine.attention, "prepare", prepare)
    assert_same(engine.generate(PROMPTS, 45), plain.generate(PROMPTS, 45))
    assert_some_drafts_held(engine)


@pytest.mark.slow
def test_sampling_keeps_the_models_distribution(engine, folder):
    """Of the second and third tokens together, the first that can be accepted drafts."""
    prompt, count, model = PROMPTS[2], 1500, reference_model(folder)
    pairs = torch.cartesian_prod(torch.arange(VOCAB), torch.arange(VOCAB))
    ids = torch.cat([torch.tensor(prompt).expand(len(pairs), -1), pairs], dim=1)
    first, second, third = model(ids).logits[:, -3:].softmax(dim=2).unbind(dim=1)
    of_pair = first.gather(1, pairs[:, :1]) * second.gather(1, pairs[:, 1:])
    expected = count * (of_pair * third).view(VOCAB, -1).sum(dim=0)

    answers = engine.generate([prompt] * count, 3, [Sampling(1.0, seed=n) for n in range(count)])
    assert engine.scheduler.load().accepted_tokens > count / 20
    cells = torch.tensor([each.tokens[1] * VOCAB + each.tokens[2] for each in answers])
    chi_square = ((cells.bincount(minlength=VOCAB**2) - expected) ** 2 / expected).sum()
    assert chi_square < 215  # passed once in 10,000 at 143 degrees of freedom


def test_a_model_that_drafts_for_itself_is_always_right(folder):
    """So its KV is whole after catching up, after full acceptance, and after a pause."""
    engine = Engine(folder, speculate=str(folder), **LIMITS | {"max_batch_tokens": 32})
    engine.forget(draft_costs=FREE)
    rejected, catching_up = [], []
    draft, run = engine.runner.speculator.drafter.forward, engine.runner.run

    def catch_up(plan, real=draft.run, **options):
        catching_up[-1] += sum(plan.counts)
        return real(plan, **options)

    def watched(plan):
        catching_up.append(0)
        result = run(plan)()
        rejected.extend(1 + plan.drafts - n for n in result.counts if not result.catching_up)
        return lambda: result

    draft.run, engine.runner.run = catch_up, watched
    prompts = random_prompts([50, 3, 41], VOCAB)
    answers = engine.generate(prompts, 48, [Sampling(1.0, seed=n) for n in range(3)], every=4)
    assert [len(each.tokens) for each in answers] == [48] * 3
    load = engine.scheduler.load()
    assert load.accepted_tokens > 90 and not any(rejected)
    assert max(catching_up) == 32  # one budget a step


@pytest.mark.slow
def test_a_real_model_that_quotes_its_prompt():
    folder = real_checkpoint()
    text = "The wheel turns because the headrace brings it water from the weir. " * 3
    prompt = AutoTokenizer.from_pretrained(folder).encode(text)
    engine = Engine(folder, speculate="ngram", max_running=1, kv_blocks=16)
    (answer,) = engine.generate([prompt], 40)
    greedy = reference_logits(reference_model(folder), prompt, answer.tokens).argmax(dim=1)
    assert answer.tokens == greedy.tolist()
    assert engine.scheduler.load().accepted_tokens > 20


@pytest.mark.parametrize("padded", [VOCAB - 2, VOCAB + 20])
def test_a_draft_model_that_is_padded_differently(folder, plain, tmp_path, padded):
    """It is the served model but for that, with a padding that would win every draw."""
    draft = shutil.copytree(folder, tmp_path / "draft")
    stored = load_file(draft / "model.safetensors")
    tables = {name: stored[name] for name in ("lm_head.weight", "model.embed_tokens.weight")}
    edit_tensors(draft, **{k: torch.cat([v, 9 * v, -9 * v])[:padded] for k, v in tables.items()})
    config = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"vocab_size": padded}))
    engine = Engine(folder, speculate=str(draft), **LIMITS)
    engine.forget(draft_costs=FREE)
    assert_same(engine.generate(PROMPTS[2:3], 30), plain.generate(PROMPTS[2:3], 30))
    assert engine.scheduler.load().accepted_tokens > (22 if padded > VOCAB else 5)

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["other"] = tokenizer["model"]["vocab"].pop("a")
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match=f"vocab_size is {padded}, and the served model's 12"):
        Engine(folder, speculate=str(draft))
