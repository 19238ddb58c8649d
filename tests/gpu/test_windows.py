"""Layers with a window beside layers without, in graphs whose blocks are freed as they go."""

import pytest

from headrace.wire.drafts import DraftCosts
from tests.checkpoints import tiny_checkpoint
from tests.gpu.cases import SHAPE, VOCAB, Case
from tests.worker.engine import random_prompts
from tests.worker.overflow import check_that_stale_slots_are_never_read

pytestmark = pytest.mark.needs_gpu

ALTERNATING = {
    "use_sliding_window": True,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


@pytest.fixture(scope="module", params=["auto", "general"])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    tiny_checkpoint(folder, "qwen3", "bfloat16", **SHAPE | ALTERNATING)
    return Case(folder, request.param, speculate="ngram", kv_offload_gib=0.25)


def test_full_layers_share_a_prefix_and_a_long_history(case):
    case.engine.forget(draft_costs=None)
    prefix, *tails = random_prompts([4100, *range(1, 60, 5)], VOCAB)
    prompts = [prefix + tail for tail in tails]
    answers = case.engine.generate(prompts, 40, every=2)
    assert answers[-1].cached_tokens == 4096
    case.check(prompts, answers)


def test_drafts_past_the_window(case):
    case.engine.forget([2000, 40], draft_costs=DraftCosts(0, 0, 0, 0))
    prompts = [each * 20 for each in random_prompts([5, 30], VOCAB)]
    case.check(prompts, case.engine.generate(prompts, 100))
    assert case.engine.scheduler.load().draft_tokens > 100


def test_preempted_for_window_blocks_and_restored(case):
    case.engine.forget([2000, 24], draft_costs=None)
    prompts = random_prompts([40, 50, 60, 900], VOCAB)
    case.check(prompts, case.engine.generate(prompts, 150))
    load = case.engine.scheduler.load()
    assert load.preemptions and load.restored_bytes


def test_freed_blocks_are_never_read(case):
    check_that_stale_slots_are_never_read(
        case.engine, [5, 1500, 300], kv_blocks=[2000, 200], draft_costs=None
    )
