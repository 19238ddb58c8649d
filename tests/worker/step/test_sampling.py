"""Sampling is per row, and its randomness depends on the seed and the position alone."""

import numpy as np
import pytest
import torch
import transformers

from headrace.wire.plan import RESERVED_BLOCK, Join, Plan, Sampling
from headrace.worker.backends.plain.sampling import draw_tokens
from headrace.worker.base.draws import WHERE_TO_DRAW, how_to_draw
from tests.worker.engine import Engine, random_prompts, reference_logits, reference_model

PROMPT, OTHER = random_prompts([20, 30], 320)
SEEDED = Sampling(1.5, top_k=50, top_p=0.95, seed=0, repetition_penalty=1.1)


@pytest.fixture(scope="module")
def started(tiny_folder):
    return Engine(tiny_folder, max_running=4, kv_blocks=32)


@pytest.fixture
def engine(started):
    started.forget()
    return started


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8}]
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_transformers_distribution(options, varied):
    logits, count = torch.randn(1, 24, generator=torch.Generator().manual_seed(0)), 20_000
    warpers = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = logits / 0.7
    for name, value in options.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    chances = scores.softmax(1)[0]

    seeds = range(count) if varied == "seed" else [7] * count
    positions = range(count) if varied == "position" else [1] * count
    records = (
        WHERE_TO_DRAW.pack(0, 0, position) + how_to_draw(Sampling(0.7, seed=seed, **options))
        for seed, position in zip(seeds, positions, strict=True)
    )
    draws = np.stack([np.frombuffer(record, np.int32) for record in records])
    table, out = torch.zeros(1, count, dtype=torch.int32), torch.zeros(count, dtype=torch.int32)
    draw_tokens(logits.expand(count, -1), torch.from_numpy(draws), True, table, out)
    deviation = (chances * (1 - chances) * count).sqrt()
    assert ((out.bincount(minlength=24) - chances * count).abs() <= 4.5 * deviation).all()


def test_a_vanishing_temperature_is_greedy(engine):
    greedy, cold = engine.generate([PROMPT] * 2, 20, [Sampling(), Sampling(1e-38, seed=3)])
    assert greedy.tokens == cold.tokens


def test_a_seeded_request_is_the_same_alone_in_a_batch_and_after_preemption(engine):
    (alone,) = engine.generate([PROMPT], 40, SEEDED)
    neighbours = [Sampling(9.0, seed=1), SEEDED, Sampling(logprobs=2)]
    assert (
        engine.generate([OTHER, PROMPT, OTHER], 40, neighbours, every=2)[1].tokens == alone.tokens
    )
    engine.forget(kv_blocks=6)
    assert engine.generate([OTHER, PROMPT], 40, SEEDED)[1].tokens == alone.tokens
    assert engine.scheduler.load().preemptions > 0
    assert engine.generate([PROMPT], 40, Sampling(1.5, seed=1))[0].tokens != alone.tokens


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"), [(1.3, 0, 0), (1, -1.5, 0), (1, 0, 2), (0.5, 1, 0.5)]
)
def test_penalties(engine, tiny_folder, repetition, presence, frequency):
    sampling = Sampling(
        repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency
    )
    plain, answer = engine.generate([PROMPT] * 2, 40, [Sampling(), sampling])
    assert answer.tokens != plain.tokens
    penalize = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))
    all_logits = reference_logits(reference_model(tiny_folder), PROMPT, answer.tokens)
    for step, logits in enumerate(all_logits):
        said = answer.tokens[:step]
        counts = torch.tensor(said, dtype=torch.long).bincount(minlength=320)
        scores = penalize(torch.tensor([PROMPT + said]), logits[None])[0]
        assert (scores - presence * (counts > 0) - frequency * counts).argmax() == answer.tokens[
            step
        ]


def test_min_tokens_bans_stop_ids_until_it_is_reached(engine):
    stop_ids = tuple(engine.generate([PROMPT], 1)[0].tokens)
    free = engine.generate([PROMPT], 9, Sampling(min_tokens=3, stop_ids=stop_ids))[0].tokens
    (answer,) = engine.generate([PROMPT], 9, Sampling(min_tokens=3, stop_ids=(*stop_ids, free[3])))
    assert answer.tokens == free[:4] and free[0] not in stop_ids


def test_logprobs_are_the_models_own_whatever_the_penalties(engine, tiny_folder):
    sampling = Sampling(0.8, top_k=9, repetition_penalty=3, logprobs=4)
    _, answer = engine.generate([OTHER, PROMPT], 12, [Sampling(), sampling])
    exact = reference_logits(reference_model(tiny_folder), PROMPT, answer.tokens).log_softmax(1)
    for token, ours, theirs in zip(answer.tokens, answer.logprobs, exact, strict=True):
        assert ours.top_ids == theirs.topk(4).indices.tolist()
        assert [ours.chosen, *ours.top_values] == pytest.approx(
            theirs[[token, *ours.top_ids]].tolist(), abs=1e-4
        )


def test_every_mix_of_extras_has_a_graph(engine, monkeypatch):
    graphs, ran = engine.runner.forward.graphs, set()

    def run(launch, *shape, real=graphs.run):
        ran.add(
            (shape[1] if launch == engine.runner.sampler.launch else 0, graphs.has(launch, *shape))
        )
        real(launch, *shape)

    monkeypatch.setattr(graphs, "run", run)
    samplings = [
        Sampling(logprobs=1),
        Sampling(min_tokens=2, stop_ids=(1,)),
        Sampling(1.0, top_k=2),
    ]
    engine.generate([PROMPT] * 3, 4, samplings, every=2)
    assert len(ran) > 3 and all(graphed for _, graphed in ran)


def test_prompt_logprobs_survive_chunking_and_the_cache(engine, tiny_folder):
    engine.generate([OTHER], 1)
    expected = reference_logits(reference_model(tiny_folder), OTHER[:1], OTHER[1:]).log_softmax(1)
    expected = expected.gather(1, torch.tensor(OTHER[1:])[:, None])[:, 0].tolist()
    (despite_the_cache,) = engine.generate([OTHER], 2, Sampling(prompt_logprobs=True))
    engine.forget(max_batch_tokens=7)
    (chunked,) = engine.generate([OTHER], 2, Sampling(prompt_logprobs=True))
    for answer in (despite_the_cache, chunked):
        assert answer.prompt_logprobs == pytest.approx(expected, abs=1e-4)


def test_three_rows_in_a_graph_of_four_write_only_their_slots_and_the_reserved_block(engine):
    runner, rows = engine.runner, [0, 1, 2]
    joins = [Join(row, bytes(4), 1, Sampling(), [[5 + row]]) for row in rows]
    runner.run(Plan(joins, [], rows, [0] * 3, [1] * 3, [True] * 3))()
    engine.pool[:, RESERVED_BLOCK] = 0
    before = engine.pool.clone()
    runner.run(Plan([], [], rows, [1] * 3, [1] * 3, [True] * 3))()
    changed = (engine.pool != before).any(dim=(0, 2, 3, 5)).nonzero().tolist()
    assert changed == [[RESERVED_BLOCK, 0], [5, 1], [6, 1], [7, 1]]
    assert engine.pool.isfinite().all()
