"""Recurrent states and their snapshots, as a caller and an operator see them."""

import pytest

from headrace.client import build_request
from tests.checkpoints import tiny_variant
from tests.e2e.serving import Served, eventually

SLOTS = 5  # a row's, and four for snapshots


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tiny_variant(tmp_path_factory.mktemp("hybrid"), "qwen3.5")
    with Served(folder, kv_blocks=126, max_running=1, kv_offload_gib=0.02) as server:
        yield server


def answer(server, prompt, **options):
    options |= {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return server.stub.Generate(build_request(prompt, **options))


def assert_like_uncached(server, prompt, cached_tokens):
    hit, cold = answer(server, prompt), answer(server, prompt, cache_salt="another tenant")
    assert (hit.usage.cached_tokens, cold.usage.cached_tokens) == (cached_tokens, 0)
    ours, expected = ([each.logprob for each in one.logprobs] for one in (hit, cold))
    assert hit.token_ids == cold.token_ids and ours == pytest.approx(expected, abs=1e-4)


def test_the_second_prompt_with_a_prefix_counts_as_missed_and_the_third_hits(hybrid):
    prefix, missed = [*range(128)], "state_cache_missed_tokens_total"
    before = hybrid.metric(missed)
    assert [answer(hybrid, prefix + [id] * 60).usage.cached_tokens for id in (1, 2)] == [0, 0]
    assert_like_uncached(hybrid, prefix + [3] * 60, 128)
    hybrid.wait_until_idle()
    assert hybrid.metric(missed) - before == 128
    assert 0 < hybrid.metric("state_cache_snapshots") <= SLOTS


def test_a_cancelled_stream_gives_its_slot_back_and_leaves_its_prompts_snapshot(hybrid):
    prompt, before = [*range(100, 200)], hybrid.metric("generation_tokens_total")
    stream = hybrid.stub.GenerateStream(build_request(prompt, max_tokens=1900, ignore_eos=True))
    next(stream)
    assert hybrid.metric("state_cache_capacity_slots") == SLOTS
    eventually(lambda: hybrid.metric("state_cache_usage_perc") == pytest.approx(1 / SLOTS))
    stream.cancel()
    hybrid.wait_until_idle()
    assert hybrid.metric("generation_tokens_total") - before < 1900
    assert hybrid.metric("state_cache_usage_perc") == 0
    assert_like_uncached(hybrid, prompt, 80)


def test_a_snapshot_comes_back_from_the_host(hybrid):
    answer(hybrid, prompt := [*range(200, 50, -1)])
    for id in range(SLOTS):  # each leaves a snapshot of its own
        answer(hybrid, [id] * 100)
    moved = hybrid.metric("host_cache_moved_bytes_total", direction="to_device")
    assert_like_uncached(hybrid, prompt, 128)
    hybrid.wait_until_idle()
    assert hybrid.metric("host_cache_moved_bytes_total", direction="to_device") > moved
