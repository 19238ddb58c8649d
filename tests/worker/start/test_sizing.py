import logging
import random

import pytest

from headrace.wire.plan import CacheSpec, Capacity
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.base.batch import Limits
from headrace.worker.start.sizing import Split, StateSplit
from tests.checkpoints import tiny_checkpoint, tiny_variant
from tests.worker.engine import Engine, random_prompts

GB = 10**9


def split_of(windows, token_bytes, max_model_len):
    sizes = {"max_running": 256, "max_batch_tokens": 8192, "block_size": 16}
    limits = Limits(max_model_len=max_model_len, **sizes)
    return Split(windows, [16 * each for each in token_bytes], limits)


@pytest.mark.parametrize(
    ("window", "token_kib", "memory", "least_tokens", "least_windows"),
    [
        (128, [24, 24], 50 * GB, 1_800_000, 1024),
        (1024, [20, 200], 20 * GB, 262_144, 64),
        (1024, [80, 800], 9 * GB, 50_000, 5),
    ],
    ids=["gpt-oss-20b", "gemma-4-26b", "gemma-4-31b"],
)
def test_both_long_and_many_requests_fit(window, token_kib, memory, least_tokens, least_windows):
    split = split_of((None, window), [each << 10 for each in token_kib], 262_144)
    full, sliding = split.blocks(split.default_first(memory), memory)
    assert 16 * full >= least_tokens and sliding >= least_windows * (window // 16 + 1)
    assert full * split.block_bytes[0] + sliding * split.block_bytes[1] > 0.99 * memory


def test_any_split_fits_and_holds_a_request_as_long_as_the_first_cache():
    draw = random.Random(0)
    for _ in range(2000):
        windows = draw.choice([(None,), (4096,), (None, 128), (None, 4096, 21), (1024, 128)])
        token_bytes = [draw.randint(1, 500) for _ in windows]
        split = split_of(windows, token_bytes, draw.choice([5000, 1 << 17]))
        memory = int(sum(split.block_bytes) * 10 ** draw.uniform(0, 5))
        most = split.largest_first(memory)
        for first in (split.default_first(memory), draw.randint(1, most), most):
            blocks = split.blocks(first, memory)
            assert min(blocks) > 0 and max(blocks) == blocks[0] == first
            assert (
                sum(n * size for n, size in zip(blocks, split.block_bytes, strict=True)) <= memory
            )
            caches = tuple(map(CacheSpec, windows, blocks))
            assert Capacity(1, 1 << 30, 1, 1, 16, caches).max_sequence_len > 16 * first
        if len(windows) == 1:
            assert split.default_first(memory) == memory // split.block_bytes[0]


def test_the_log_says_what_each_pool_holds(tmp_path, caplog):
    layers = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    folder = tiny_checkpoint(tmp_path, "qwen2", num_hidden_layers=3, **layers)
    with caplog.at_level(logging.INFO):
        capacity = Engine(folder, kv_blocks=1000).capacity
    full, sliding = capacity.caches
    assert (capacity.kv_blocks, sliding.block_bytes) == (1000, 2 * full.block_bytes)
    assert "the KV pool holds 16000 tokens" in caplog.text
    assert f"2 layers with a window of 21 holds {16 * sliding.blocks} tokens" in caplog.text
    assert sliding.blocks < 1000


@pytest.mark.parametrize(
    ("state_mib", "token_kib", "memory", "least_rows", "least_tokens"),
    [(50, 32, 64 * GB, 256, 900_000), (148, 64, 19 * GB, 80, 80_000), (62, 20, 4 * GB, 40, 40_000)],
    ids=["qwen3.5-4b", "qwen3.5-27b", "qwen3.5-35b-a3b"],
)
def test_states_leave_room_for_kv_and_snapshots(
    state_mib, token_kib, memory, least_rows, least_tokens
):
    limits = split_of((None,), [1], 262_144).limits
    states = StateSplit(state_mib << 20, token_kib << 10, limits, snapshots=True)
    slots = states.default_slots(memory)
    assert least_rows <= states.rows(slots) <= slots - 2
    assert memory - slots * states.state_bytes >= least_tokens * states.token_bytes


def test_max_running_adapts_to_the_states_that_fit_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(CpuDevice, "default_pool_bytes", lambda *_: 150_000)
    engine = Engine(tiny_variant(tmp_path, "qwen3.5"), max_running=16, max_model_len=64)
    capacity = engine.capacity
    assert 1 < capacity.max_running < capacity.states.blocks < 16
    assert sum(each.blocks * each.block_bytes for each in capacity.pools) <= 150_000
    assert f"--max-running is {capacity.max_running} instead of 16" in caplog.text
    answers = engine.generate(random_prompts([5] * 16, 320), 3)
    assert [len(each.tokens) for each in answers] == [3] * 16
