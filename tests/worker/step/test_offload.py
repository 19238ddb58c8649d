"""Blocks that come back from the host's memory are the ones that left."""

import pytest
import torch

from headrace.wire.errors import StartupError
from headrace.worker.step import host_pool
from tests.worker.engine import Engine, random_prompts

FIRST, FLUSH, REPLY = random_prompts([100, 180, 5], 320)


@pytest.fixture(scope="module")
def roomy(tiny_folder):
    return Engine(tiny_folder, kv_blocks=100, prefix_cache=False)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_chats_next_turn_computes_only_what_is_new(tiny_folder, kv_cache_dtype):
    turns = []
    for settings in ({"kv_blocks": 100}, {"kv_blocks": 12, "kv_offload_gib": 0.001}):
        engine = Engine(tiny_folder, kv_cache_dtype=kv_cache_dtype, keep_logits=True, **settings)
        (answer,) = engine.generate([FIRST], 30)
        engine.generate([FLUSH], 10)
        turns += engine.generate([FIRST + answer.tokens + REPLY], 20)
    stayed, restored = turns
    assert stayed.cached_tokens == restored.cached_tokens == 128
    assert engine.scheduler.load().restored_bytes == 8 * engine.capacity.caches[0].block_bytes
    assert torch.equal(torch.stack(stayed.logits), torch.stack(restored.logits))


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_preempted_requests_come_back_without_being_computed_again(tiny_folder, roomy, speculate):
    engine = Engine(tiny_folder, kv_blocks=12, kv_offload_gib=0.001, speculate=speculate)
    prompts = random_prompts([40, 50, 30, 20], 320)
    answers, expected = (each.generate(prompts, 100) for each in (engine, roomy))
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    load = engine.scheduler.load()
    assert load.preemptions > 0 and load.restored_bytes > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_offload_gib": 1e-9}, "holds no KV block"),
        ({"kv_offload_gib": 1e6}, "has only"),
        ({"kv_offload_gib": 0.3, "tensor_parallel": 2}, "has only 0.2 GiB"),
        ({"kv_offload_gib": 1, "prefix_cache": False}, "drop --no-prefix-cache"),
    ],
)
def test_refusals(tiny_folder, settings, cause, tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("200000000\n")
    monkeypatch.setattr(host_pool, "_CONTAINER_LIMIT", limit)
    with pytest.raises(StartupError, match=cause):
        Engine(tiny_folder, kv_blocks=4, **settings)
