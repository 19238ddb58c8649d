"""The costs of a step, as measured at the start."""

import random
from functools import partial
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from headrace.wire.plan import AttentionCosts, StepCosts
from headrace.worker.start import timing
from headrace.worker.start.timing import fit_costs
from tests.checkpoints import HYBRIDS, VARIANTS, tiny_checkpoint
from tests.scheduler.sim.fairness import modelled_s
from tests.worker.engine import Engine, random_prompts


@pytest.fixture(scope="module")
def untimed(tmp_path_factory):
    return Engine(tiny_checkpoint(tmp_path_factory.mktemp("timing")))


def fit(engine, seconds):
    capacity = replace(engine.capacity, max_model_len=8192, max_batch_tokens=1024, max_running=16)
    return fit_costs(engine.runner.forward, capacity, 1000, seconds)


def test_nothing_is_timed_without_the_flag(untimed):
    assert untimed.capacity.step_costs is None


def test_the_probes_recover_the_costs_of_a_known_device(untimed):
    sizes = tuple(range(1, 1025))
    seconds = tuple(max(2e-3, size * 1e-3 / 32) for size in sizes)
    true = StepCosts(sizes, seconds, 2e-5, (AttentionCosts(None, 5e-7, 1e-8, 9e-7),), 16)

    def step_s(probe):
        if probe.tokens == 1:
            return modelled_s(true, [probe.start] * probe.rows, [])
        return modelled_s(true, [], [(probe.start, probe.tokens)] * probe.rows)

    costs = fit(untimed, step_s)
    assert costs.seconds == pytest.approx([true.of_tokens(size) for size in costs.sizes])
    (attention,) = costs.attention
    found = costs.per_row, attention.per_key, attention.per_pair, attention.per_chunk_key
    assert found == pytest.approx((2e-5, 5e-7, 1e-8, 9e-7), rel=1e-3)


@pytest.mark.parametrize(("per_pair", "slowed"), [(1e-7, 1.25), (1e-9, 1)])
def test_attention_that_matters_is_timed_at_the_power_limit(untimed, monkeypatch, per_pair, slowed):
    monkeypatch.setitem(timing._SUSTAINED_S, "cpu", 0.3)

    def step_s(probe):
        pairs = probe.rows * probe.tokens * (probe.start + probe.tokens / 2)
        return 0.01 + pairs * per_pair * (1.25 if probe.sustained_s else 1)

    (attention,) = fit(untimed, step_s).attention
    assert attention.per_pair == pytest.approx(slowed * per_pair, rel=0.01)


def test_a_sustained_probe_reports_its_late_steps(untimed):
    times = iter([0.01] * 10 + [0.0125] * 12 + [0.5] * 2)
    runner = Mock(forward=Mock(decoder=untimed.runner.forward.decoder))
    runner.run = lambda plan: partial(Mock, step_s=next(times))
    assert timing._time(runner, untimed.capacity, timing.Probe(1, 0, 4, 0.3)) == 0.0125


def test_noise_makes_no_cost_negative_and_no_larger_step_cheaper(untimed):
    rng = random.Random(0)
    for _ in range(100):
        costs = fit(untimed, lambda probe: 10 ** rng.uniform(-4, 0))
        assert costs.seconds[0] > 0 and [*costs.seconds] == sorted(costs.seconds)
        assert costs.per_row >= 0 and all(a.per_key > 0 < a.per_pair for a in costs.attention)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gpt-oss", {"speculate": "ngram", "kv_offload_gib": 0.001}),
        ("qwen3.5", {}),
        ("gemma3", {"kv_blocks": 6, "max_running": 3, "max_batch_tokens": 50}),
        ("mixtral", {"max_model_len": 6, "max_running": 2}),
    ],
)
def test_timing_leaves_nothing_behind_and_answers_stay_the_same(tmp_path, variant, settings):
    family, config = (VARIANTS | HYBRIDS)[variant]
    engine = Engine(tiny_checkpoint(tmp_path, family, **config), max_step_ms=0.001, **settings)
    assert not any(pool.any() for pool in [*engine.pools, engine.runner.forward.pools.states])
    capacity = engine.capacity
    assert capacity.step_costs.sizes[-1] == capacity.max_batch_tokens
    longest = min(90, capacity.max_sequence_len - 4)
    prompts = random_prompts([1, longest, longest // 2], capacity.vocab_size)
    timed = engine.generate(prompts, 4, every=1)
    engine.forget(step_costs=None)
    assert [each.tokens for each in timed] == [each.tokens for each in engine.generate(prompts, 4)]
