"""The Triton kernels compile for Ampere, Ada and Blackwell, and fit in their shared memory."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from headrace.worker.kernels.runtime.target import portable
from tests.bench.shapes import shape_fields
from tests.worker.kernels.absent_card import shared_bytes

CARDS = AMPERE, ADA, BLACKWELL = (8, 0), (8, 9), (12, 0)
GENERAL, FP8_KV = {"kernels": "general"}, {"kv_cache_dtype": "fp8"}


def gptq(bits, group):
    quantization = {"quant_method": "gptq", "bits": bits, "group_size": group}
    return shape_fields("qwen3-30b-a3b", 1, quantization_config=quantization)


def capped(head_dim):
    """A soft cap takes attention from FlashInfer to Triton."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151936}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": head_dim}
    options = {"query_pre_attn_scalar": head_dim, "attn_logit_softcapping": 50.0}
    lengths = {"num_hidden_layers": 2, "max_position_embeddings": 40960, "sliding_window": 4096}
    return {"model_type": "gemma2", "rope_theta": 1e6} | sizes | heads | options | lengths


MODELS = {
    "gemma4": (shape_fields("gemma-4-26b-a4b", 2), GENERAL | {"speculate": "ngram"}),
    "gemma4-fp8": (shape_fields("gemma-4-26b-a4b", 1), FP8_KV | {"quantization": "fp8"}),
    "gemma4-float16": (
        shape_fields("gemma-4-31b", 2),
        {"dtype": "float16", "block_size": 32, "max_loras": 1},
    ),
    "hybrid-fp8": (
        shape_fields("qwen3.5-35b-a3b-fp8", 2),
        GENERAL | {"speculate": "mtp", "max_loras": 1},
    ),
    "hybrid": (shape_fields("qwen3.5-27b", 2), {}),
    "hybrid-adapters": (
        shape_fields("qwen3.5-27b", 2),
        {"dtype": "float16", "max_loras": 2, "max_lora_rank": 512},
    ),
    "mxfp4": (shape_fields("gpt-oss-20b", 2), FP8_KV),
    "int8": (shape_fields("qwen3-30b-a3b", 1), GENERAL | {"quantization": "int8"}),
    "int4": (gptq(4, 128), GENERAL),
    "int3": (gptq(3, 128), GENERAL),
    "int2": (gptq(2, 128), GENERAL),
    "int4-g32": (gptq(4, 32), GENERAL),
    **{f"heads-{size}": (capped(size), GENERAL) for size in (64, 96, 128, 256)},
    **{f"heads-{size}-fp8": (capped(size), GENERAL | FP8_KV) for size in (64, 96, 128, 256)},
}
# Those that take the most shared memory, and those that handle FP8, for which Ampere has no type.
FRAGILE = [
    ("gemma4-fp8", AMPERE, "attention_kernel rotate_and_store_kernel packed_matmul grouped_kernel"),
    ("gemma4-fp8", ADA, "fp8_matmul"),
    ("heads-256", BLACKWELL, "attention_kernel"),
    ("hybrid", BLACKWELL, "scan_kernel"),
    ("int4", ADA, "packed_matmul"),
]
large = pytest.mark.skipif(not os.getenv("HEADRACE_TEST_LARGE"), reason="it takes long")
EVERYTHING = [pytest.param(model, card, "", marks=large) for model in MODELS for card in CARDS]


@pytest.fixture(scope="module")
def compiler():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()  # starts the process
        yield pool


@pytest.mark.parametrize(("model", "card", "kernels"), FRAGILE + EVERYTHING, ids=str)
def test_kernels_compile_and_fit(compiler, tmp_path, model, card, kernels):
    fields, flags = MODELS[model]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    compiled = compiler.submit(shared_bytes, tmp_path, card, flags, kernels.split()).result()
    assert compiled
    assert [(name, size) for name, size in compiled if size > portable(card).shared_bytes] == []
