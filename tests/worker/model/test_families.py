"""Mixtures of experts, Gemma and Phi-4 give transformers' logits by every route, in float32."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.wire.plan import Sampling
from tests.checkpoints import VARIANTS, real_checkpoint, tiny_variant
from tests.worker.engine import Engine, random_prompts, reference_logits, relative_error

REPEATING = Sampling(presence_penalty=-5)  # so that n-gram drafts are accepted


def eager_model(folder):
    """transformers' default attention leaves out Gemma 2's cap."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def assert_like(model, engine, prompts, *arguments, **options):
    answers = engine.generate(prompts, *arguments, **options)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference_logits(model, prompt, answer.tokens)
        assert len(answer.logits) == len(expected)
        assert max(map(relative_error, answer.logits, expected)) < 1e-4
    return answers


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_route_past_the_window(variant, tmp_path):
    model = eager_model(folder := tiny_variant(tmp_path, variant))
    settings = {"keep_logits": True, "max_running": 4, "max_batch_tokens": 29}
    long, short, other, flush = random_prompts([70, 5, 28, 125], 320)

    engine = Engine(folder, kv_blocks=8, kv_offload_gib=0.001, **settings)
    assert_like(model, engine, [short, long, other], 5, every=1)  # chunked, in a mixed batch
    assert assert_like(model, engine, [long], 2)[0].cached_tokens == 64
    engine.generate([flush], 1)
    restored = engine.scheduler.load().host_hit_tokens
    assert assert_like(model, engine, [long], 2)[0].cached_tokens == 64
    assert engine.scheduler.load().host_hit_tokens > restored

    engine = Engine(folder, kv_blocks=4, speculate="ngram", **settings)
    assert_like(model, engine, [other[:14], long[:14]], 22, REPEATING)
    load = engine.scheduler.load()
    assert load.preemptions > 0 and load.accepted_tokens > 0


def test_a_draft_costs_the_experts_that_it_opens(tmp_path):
    def of_a_draft(chosen):
        """For one row, and for eight."""
        folder = tiny_variant(tmp_path / str(chosen), "mixtral", num_experts_per_tok=chosen)
        by_tokens = Engine(folder, speculate="ngram", kv_blocks=4).capacity.draft_costs.by_tokens
        return by_tokens[2] - by_tokens[1], by_tokens[16] - by_tokens[8]

    few, half, every = map(of_a_draft, (1, 3, 6))
    assert half[0] > few[0] > every[0] == 0
    assert half[1] < half[0] / 20, "eight rows have opened nearly all"


@pytest.mark.skipif(not os.getenv("HEADRACE_TEST_LARGE"), reason="it downloads 2.7 GB")
@pytest.mark.timeout(1800)
def test_real_granite_gives_transformers_greedy_tokens():
    folder = real_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    questions = ["How does a water mill work?", "Write a Python function that reverses a list."]
    chats = [[{"role": "user", "content": each}] for each in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    settings = {"keep_logits": True, "max_running": 2, "max_batch_tokens": 48, "kv_blocks": 32}
    answers = Engine(folder, **settings).generate(prompts, 64)
    model = eager_model(folder)
    # The prompts contain the EOS, which is also the padding, and transformers would mask that.
    model.generation_config.eos_token_id = model.generation_config.pad_token_id = None
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)
        assert answer.tokens == ids[0, len(prompt) :].tolist()
        expected = reference_logits(model, prompt, answer.tokens)
        error = max(map(relative_error, answer.logits, expected))
        print(f"{len(prompt)} + 64 tokens, error {error:.1e}: {tokenizer.decode(answer.tokens)!r}")
        assert error < 1e-3
