"""Models whose windows free KV blocks give transformers' logits, by every route."""

import pytest
import torch

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import RESERVED_BLOCK
from headrace.worker.base.batch import Kind
from tests.checkpoints import tiny_checkpoint
from tests.worker.engine import (
    Engine,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)
from tests.worker.overflow import (
    check_that_an_overflow_fails_alone,
    check_that_stale_slots_are_never_read,
)

WINDOW = 21
MIXED = {
    "use_sliding_window": True,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FREE_DRAFTS = DraftCosts(0, 0, 0, 0)
PROMPT, FLUSH, REPLY = random_prompts([100, 180, 5], 319)


class Model:
    def __init__(self, folder, family, **overrides):
        self.folder = tiny_checkpoint(folder, family, sliding_window=WINDOW, **overrides)
        self.reference = reference_model(self.folder)

    def engine(self, **settings):
        usual = {"block_size": 8, "max_running": 4, "kv_blocks": 64, "keep_logits": True}
        return Engine(self.folder, **usual | settings)

    def check(self, prompts, answers):
        for prompt, answer in zip(prompts, answers, strict=True):
            expected = reference_logits(self.reference, prompt, answer.tokens)
            assert answer.tokens == expected.argmax(dim=1).tolist()
            assert max(map(relative_error, answer.logits, expected)) < 1e-4

    def run(self, engine, prompts, max_tokens, **options):
        answers = engine.generate(prompts, max_tokens, **options)
        self.check(prompts, answers)
        return answers


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("mixed"), "qwen3", **MIXED)


@pytest.fixture(scope="module", params=["mixed", "only-windows"])
def model(request, mixed, tmp_path_factory):
    return mixed if request.param == "mixed" else Model(tmp_path_factory.mktemp("all"), "mistral")


def shrink_windows(engine, blocks, **capacity):
    engine.forget([blocks if each.window else 64 for each in engine.capacity.caches], **capacity)


@pytest.mark.parametrize("max_batch_tokens", [13, 512])
def test_a_request_runs_in_the_blocks_of_one_window(model, max_batch_tokens):
    engine = model.engine()
    shrink_windows(engine, 4, max_batch_tokens=max_batch_tokens)
    model.run(engine, [PROMPT], 30)


def test_the_same_prompt_a_shared_prefix_and_the_next_turn_hit(model):
    engine = model.engine()
    (first,) = model.run(engine, [PROMPT], 30)
    later = [PROMPT, PROMPT[:50] + REPLY, PROMPT + first.tokens + REPLY]
    assert [each.cached_tokens for each in model.run(engine, later, 12)] == [96, 48, 128]


@pytest.mark.parametrize("kv_offload_gib", [0, 0.001])
def test_preempted_for_lack_of_window_blocks(model, kv_offload_gib):
    engine = model.engine(kv_offload_gib=kv_offload_gib)
    shrink_windows(engine, 9)
    model.run(engine, [PROMPT[:5], PROMPT[5:12], FLUSH[:7], FLUSH[7:60]], 40)
    load = engine.scheduler.load()
    assert load.preemptions and bool(load.restored_bytes) == bool(kv_offload_gib)


def test_of_a_window_only_the_end_comes_back_from_the_host(model):
    engine = model.engine(kv_blocks=24, kv_offload_gib=0.002)
    (first,) = engine.generate([PROMPT], 30)
    for flush in random_prompts([180] * 4, 319, seed=1):
        engine.generate([flush], 2)
    (second,) = model.run(engine, [PROMPT + first.tokens + REPLY], 10)
    assert second.cached_tokens == 128
    blocks = [(3 if each.window else 16) * each.block_bytes for each in engine.capacity.caches]
    assert engine.scheduler.load().restored_bytes == sum(blocks)


@pytest.mark.parametrize("follows_places", [True, False])
@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_drafts(model, drafter, follows_places):
    engine = model.engine(speculate="ngram" if drafter == "ngram" else str(model.folder))
    for each in engine.runner.forward.decoder.mixers.values():
        each.follows_places = follows_places
    shrink_windows(engine, 14, draft_costs=FREE_DRAFTS)
    model.run(engine, [PROMPT, REPLY * 8], 50)
    load = engine.scheduler.load()
    assert load.draft_tokens > 50 and (drafter == "ngram" or load.accepted_tokens > 50)


def test_a_passed_block_is_in_no_batch(model):
    engine, tables = model.engine(), []
    spec, attention = next(iter(engine.runner.forward.decoder.mixers.items()))
    attention.prepare = lambda b, real=attention.prepare: real(b) or tables.append(b.blocks)
    engine.generate([PROMPT], 30)
    assert spec.window and (tables[-1] != RESERVED_BLOCK).tolist() == [False] * 13 + [True] * 4


def test_no_nan_spreads_through_a_freed_block(mixed):
    check_that_stale_slots_are_never_read(mixed.engine(), [5, 90, 16], kv_blocks=[64, 12])
    check_that_an_overflow_fails_alone(mixed.engine(kv_blocks=20), mixed.check, 68, 9)


def test_full_layers_share_a_prefix_beside_layers_with_a_window(tmp_path):
    model = Model(tmp_path, "qwen3", **MIXED, max_position_embeddings=2200)
    engine, seen = model.engine(max_running=32, kv_blocks=300), {None: [], WINDOW: []}
    history, *turns = random_prompts([2096, 20, 9], 320)
    engine.generate([history], 1)
    for spec, each in engine.runner.forward.decoder.mixers.items():
        each.least_shared_saving = None if spec.window else 1024
        each.prepare = lambda b, real=each.prepare, to=seen[spec.window]: real(b) or to.append(b)
    model.run(engine, [history + turn for turn in turns], 3)
    assert [(each.kind, len(each.shared[0].runs)) for each in seen[None]] == [
        (Kind.SHARED, runs) for runs in (29, 2, 2)
    ]
    assert [(each.kind, each.shared) for each in seen[WINDOW]] == [(Kind.SHARED, ())] * 3


def test_a_step_counts_only_the_window_as_read(mixed):
    engine, results = mixed.engine(), []
    commit = engine.scheduler.commit
    engine.scheduler.commit = lambda result: results.append(result) or commit(result)
    engine.generate([PROMPT], 2)
    weights, token = engine.runner.forward.decoder.weights, 2 * 2 * 16 * torch.float32.itemsize
    kv_bytes = [each.bytes_read - weights.step_bytes() for each in results]
    assert kv_bytes == [3 * 100 * token, (101 + 2 * WINDOW) * token]
