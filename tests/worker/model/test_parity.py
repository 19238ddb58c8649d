"""Optimizations are invisible: in float32, every route gives transformers' tokens and logits."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.checkpoints import edit_config, real_checkpoint, tiny_checkpoint
from tests.worker.engine import (
    Engine,
    kv_in_fp8,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)

WINDOW = {"use_sliding_window": True, "sliding_window": 21}
STORY = (
    "The mill stood where the river narrowed, and a long channel of cut stone carried water to its "
    "wheel. Each spring the miller walked the bank with a rake, clearing branches and silt, and "
    "counted the cracks that the frost had opened. His daughter followed with a notebook. She "
    "measured how fast a leaf travelled between two posts, and how many sacks of flour were filled "
    "before noon, because she suspected that the one number could be worked out from the other. "
    "In the third year she showed her father a table of figures and a drawing of a wider gate. He "
    "studied both for a long time, put on his coat, and went to see the carpenter in the village, "
    "who listened to the plan and said"
)


class Case:
    def __init__(self, folder, prompt, **settings):
        self.engine = Engine(folder, keep_logits=True, max_running=4, kv_blocks=64, **settings)
        self.prompt = prompt
        model = reference_model(folder)
        model.generation_config.eos_token_id = None
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)
        self.tokens = ids[0, len(prompt) :].tolist()
        self.logits = reference_logits(model, prompt, self.tokens)
        assert (len(prompt), len(self.tokens)) == (128, 64)

    def others(self, *lengths):
        return random_prompts(lengths, self.engine.capacity.vocab_size)

    def check(self, answer):
        assert answer.tokens == self.tokens
        assert max(map(relative_error, answer.logits, self.logits)) < 1e-3


@pytest.fixture(
    scope="module", params=[pytest.param("smollm2", marks=pytest.mark.slow), "tiny-qwen3"]
)
def loaded(request, tmp_path_factory):
    if request.param == "smollm2":
        folder = real_checkpoint()
        return Case(folder, AutoTokenizer.from_pretrained(folder).encode(STORY)[:128])
    return Case(tiny_checkpoint(tmp_path_factory.mktemp("tiny")), *random_prompts([128], 320, 1))


@pytest.fixture
def case(loaded):
    loaded.engine.forget()
    return loaded


def test_alone_then_from_the_prefix_cache(case):
    (first,) = case.engine.generate([case.prompt], 64, depth=1)
    (second,) = case.engine.generate([case.prompt], 64)
    assert (first.cached_tokens, second.cached_tokens) == (0, 112)
    case.check(first)
    case.check(second)


def test_in_a_mixed_batch_of_three_rows_padded_to_four(case):
    before, after = case.others(5, 9)
    case.check(case.engine.generate([before, case.prompt, after], 64, every=3)[1])


def test_chunked(case):
    case.engine.forget(max_batch_tokens=13)
    case.check(*case.engine.generate([case.prompt], 64))


def test_preempted(case):
    case.engine.forget(kv_blocks=14)
    answers = case.engine.generate([*case.others(40), case.prompt], 64)
    assert case.engine.scheduler.load().preemptions > 0
    case.check(answers[1])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "rope_theta": 500.0,
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 64,
                }
            },
        ),
        (
            "qwen3",
            {
                "max_position_embeddings": 256,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 64,
                },
            },
        ),
        ("mistral", {"sliding_window": 37}),
        ("mistral", {"sliding_window": None}),
        ("phi3", {"sliding_window": 150, "hidden_size": 384, "head_dim": 96}),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True}),
    ],
    ids=[
        "tied-llama",
        "qwen2",
        "linear",
        "llama3",
        "yarn",
        "mistral",
        "mistral-whole",
        "phi3",
        "qwen2-windows",
        "qwen3-windows",
        "llama-biases",
        "qwen3-biases",
    ],
)
def test_families_past_their_window_or_original_context(tmp_path, family, overrides):
    case = Case(tiny_checkpoint(tmp_path, family, **overrides), *random_prompts([128], 320))
    case.check(*case.engine.generate([case.prompt], 64))
    case.engine.forget(max_batch_tokens=29)
    case.check(case.engine.generate([*case.others(9), case.prompt], 64)[1])


@pytest.mark.parametrize(
    ("original", "max_model_len", "name"),
    [(64, None, "longrope"), (64, None, "su"), (256, 256, "longrope")],
    ids=["long", "old-name", "short"],
)
def test_longrope_takes_the_factors_of_the_served_context(tmp_path, original, max_model_len, name):
    factors = {
        "short_factor": [1 + pair / 8 for pair in range(8)],
        "long_factor": [1.5**pair for pair in range(8)],
    }
    folder = tiny_checkpoint(
        tmp_path,
        "phi3",
        original_max_position_embeddings=original,
        rope_scaling={"type": "longrope", **factors},
    )
    # As Phi-3.5 is published: the original context stands outside, and no factor is given.
    edit_config(folder, "rope_parameters", rope_scaling={"type": name, **factors})
    case = Case(folder, *random_prompts([128], 320), max_model_len=max_model_len)
    case.engine.forget(max_batch_tokens=29)
    case.check(case.engine.generate([*case.others(9), case.prompt], 64)[1])


@pytest.mark.parametrize("block_size", [8, 16, 32])
def test_prompts_around_a_block_that_share_it_in_one_step(tmp_path, block_size):
    folder = tiny_checkpoint(tmp_path)
    engine, model = Engine(folder, keep_logits=True, block_size=block_size), reference_model(folder)
    (longest,) = random_prompts([block_size + 1], 320)
    prompts = [longest[:-1], longest[:-1], longest, longest, longest[:1]]
    answers = engine.generate(prompts, 4)
    assert answers[3].cached_tokens == block_size
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference_logits(model, prompt, answer.tokens)
        assert relative_error(torch.stack(answer.logits), expected) < 1e-4
    assert engine.pool[:, 0].isfinite().all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_close_to_float32_as_transformers_is(tmp_path, dtype):
    folder = tiny_checkpoint(tmp_path, dtype=dtype)
    (prompt,) = random_prompts([40], 320)
    (answer,) = Engine(folder, keep_logits=True, dtype=dtype).generate([prompt], 16)
    exact, theirs = (
        reference_logits(reference_model(folder, each), prompt, answer.tokens)
        for each in (torch.float32, getattr(torch, dtype))
    )
    assert relative_error(torch.stack(answer.logits), exact) < 1.5 * relative_error(theirs, exact)


def test_an_fp8_pool_is_a_quarter_of_float32s_and_only_rounds(tiny_folder):
    wide, narrow = (
        Engine(tiny_folder, keep_logits=True, kv_blocks=8, kv_cache_dtype=each)
        for each in ("auto", "fp8")
    )
    assert wide.pool.nbytes == 4 * narrow.pool.nbytes
    (prompt,), model = random_prompts([40], 320), reference_model(tiny_folder)
    (answer,) = narrow.generate([prompt], 16)
    exact = reference_logits(model, prompt, answer.tokens)
    with kv_in_fp8():
        rounded = reference_logits(model, prompt, answer.tokens)
    assert (
        relative_error(torch.stack(answer.logits), rounded) < 1e-3 < relative_error(exact, rounded)
    )


def test_short_rows_are_not_padded_to_a_long_one(tiny_folder):
    engine, keys_read = Engine(tiny_folder, kv_blocks=200), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def counting(queries, keys, *rest, **options):
        keys_read.append(keys.shape[0] * keys.shape[2] * (queries.shape[2] == 1))
        return attend(queries, keys, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
        engine.generate(random_prompts([400, *[3] * 15], 320), 2)
    layers, own_keys = 2, 416 + 15 * 16
    assert sum(keys_read) == layers * own_keys
