"""Speculation and the host cache, as a caller and an operator see them."""

import shutil

import pytest

from headrace.client import build_request
from tests.checkpoints import byte_tokenizer
from tests.e2e.serving import Served


@pytest.fixture(scope="module")
def drafting(tiny_folder):
    flags = {"kv_blocks": 8, "max_running": 4, "kv_offload_gib": 0.01}
    with Served(tiny_folder, speculate="ngram", **flags) as server:
        yield server


def answer(server, prompt, **options):
    responses = list(server.stub.GenerateStream(build_request(prompt, temperature=0, **options)))
    last, text = responses[-1], "".join(each.text for each in responses)
    ids = [id for each in responses for id in each.token_ids]
    logprobs = sum(len(each.logprobs) for each in responses)
    return ids, text, logprobs, last.finish_reason, last.stop_string, last.usage.output_tokens


def test_every_way_to_end_holds_inside_accepted_drafts(tiny, drafting):
    # A reward for repeating itself makes the random model predictable.
    options = {"presence_penalty": -2, "frequency_penalty": -2, "logprobs": 1}
    prompts = ([id] for id in range(40, 90))
    prompt = next(
        each for each in prompts if answer(tiny, each, max_tokens=9, **options)[1].isascii()
    )
    ids, text, *_ = answer(tiny, prompt, max_tokens=30, **options)
    for length in range(12, 20):
        for ending in (
            {"max_tokens": length},
            {"max_tokens": 30, "stop": text[-length:]},
            {"max_tokens": 30, "stop": text[-1], "min_tokens": length},
            {"max_tokens": 30, "stop_token_ids": ids[-1:], "min_tokens": length},
        ):
            ours, plain = (answer(each, prompt, **options, **ending) for each in (drafting, tiny))
            assert ours == plain
    drafting.wait_until_idle()
    accepted = drafting.metric("spec_decode_num_accepted_tokens_total")
    assert 100 < accepted < drafting.metric("spec_decode_num_draft_tokens_total")


def test_a_history_comes_back_from_the_host(drafting):
    first, other = (build_request([id] * 100, max_tokens=5, temperature=0) for id in (1, 2))
    before = drafting.metric("host_cache_hits_total")
    cold, _, restored = map(drafting.stub.Generate, (first, other, first))
    assert (restored.token_ids, restored.usage.cached_tokens) == (cold.token_ids, 96)
    drafting.wait_until_idle()
    hits = drafting.metric("host_cache_hits_total") - before
    moved = drafting.metric("host_cache_moved_bytes_total", direction="to_device")
    assert hits >= 80 and moved == (before + hits) * 2 * 2 * 2 * 16 * 4


def test_a_draft_model_with_other_tokens_is_refused(tiny_folder, tmp_path):
    draft = shutil.copytree(tiny_folder, tmp_path / "draft")
    byte_tokenizer(vocab_size=300).save_pretrained(draft)
    for source, cause in [(draft, "another vocabulary"), ("./nowhere", "takes ngram, mtp, a")]:
        with Served(tiny_folder, wait=False, speculate=source) as server:
            assert server.wait_for_exit() == 1
            assert cause in server.logs(level="error")[0]["message"]
