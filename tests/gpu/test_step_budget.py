"""A time budget: small chunks behind long histories, which graphs split along their keys."""

import pytest

from headrace.wire.plan import StepCosts
from headrace.worker.base.batch import Kind
from tests.checkpoints import tiny_checkpoint
from tests.gpu.cases import SHAPE, VOCAB, Case
from tests.gpu.test_constraints import nothing_compiles
from tests.worker.engine import random_prompts
from tests.worker.overflow import check_that_stale_slots_are_never_read

pytestmark = [pytest.mark.needs_gpu, pytest.mark.hopper]

CONFIGS = {
    "full": {},
    "wide": {"head_dim": 256},
    "window": {"use_sliding_window": True, "sliding_window": 2000}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}


@pytest.fixture(scope="module", params=CONFIGS)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    tiny_checkpoint(folder, "qwen3", "bfloat16", **SHAPE | CONFIGS[request.param])
    return Case(folder, "auto", max_step_ms=10)


def steps_of(tokens, engine):
    """Costs by which exactly so many tokens fit into a step."""
    return StepCosts((tokens, engine.capacity.max_batch_tokens), (1e-3, 1), 0, (), 16)


@pytest.mark.parametrize("tokens", [32, 128, 192, 640])
def test_a_long_prompt_beside_streams(case, monkeypatch, tokens):
    engine, split = case.engine, set()
    engine.forget(step_costs=steps_of(tokens, engine))
    forward = engine.runner.forward

    def launch(plan, run=engine.runner.run):
        result = run(plan)
        batch = forward.staged[0]
        if batch.graphed and all(m._chunks._splits[0] for m in forward.decoder.mixers.values()):
            split.add((batch.kind, batch.tokens))
        return result

    monkeypatch.setattr(engine.runner, "run", launch)
    prompts = random_prompts([5, 300, 8000], VOCAB)
    with nothing_compiles(monkeypatch):
        answers = engine.generate(prompts, 8400 // tokens + 10, every=2)
    assert (Kind.MIXED, tokens) in split
    case.check(prompts, answers)


def test_a_next_turn_alone_by_the_measured_costs(case):
    case.engine.forget()
    history, turn = random_prompts([6000, 50], VOCAB)
    case.engine.generate([history], 1)
    answers = case.engine.generate([history + turn], 5)
    assert answers[0].cached_tokens > 5900
    assert all(
        each._chunks._splits[0] for each in case.engine.runner.forward.decoder.mixers.values()
    )
    case.check([history + turn], answers)


def test_unwritten_slots_are_never_read(case):
    costs = steps_of(128, case.engine)
    check_that_stale_slots_are_never_read(case.engine, [5, 2500, 300], step_costs=costs)


@pytest.mark.parametrize(
    ("settings", "is_paced"),
    [({}, True), ({"deterministic": True}, True), ({"speculate": "ngram"}, False)],
)
def test_steps_are_paced_without_the_flag(tmp_path, settings, is_paced):
    tiny_checkpoint(tmp_path, "qwen3", "bfloat16", **SHAPE)
    case = Case(tmp_path, "auto", **settings)
    assert (case.engine.capacity.step_costs is not None) == is_paced
    case.engine.forget(step_costs=case.engine.capacity.step_costs)
    case.check_a_mixed_batch()
