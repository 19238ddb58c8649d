"""Saves a checkpoint of a real model's shape with random weights, which run just as fast.

python -m tests.bench.shapes SHAPE FOLDER

The large shapes get only a config and a tokenizer. Serve those with --random-weights. So does any
shape with --tekken, whose tokenizer is Mistral's real one, of 131,072 tokens.
"""

import argparse
import json
from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mistral import convert_tekken_tokenizer

from tests.checkpoints import byte_tokenizer

SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "max_position_embeddings"),
)
TIED = {"tie_word_embeddings": True}
SHAPES = {
    "qwen3-0.6b": ("qwen3", (28, 1024, 3072, 16, 8, 151936, 40960), TIED),
    "qwen3-4b": ("qwen3", (36, 2560, 9728, 32, 8, 151936, 40960), TIED),
    "qwen3-8b": ("qwen3", (36, 4096, 12288, 32, 8, 151936, 40960), {}),
    "qwen2-7b": ("qwen2", (28, 3584, 18944, 28, 4, 152064, 32768), {}),
    "llama-3-8b": ("llama", (32, 4096, 14336, 32, 8, 128256, 8192), {}),
    "phi-3-mini": ("phi3", (32, 3072, 8192, 32, 32, 32064, 4096), {"sliding_window": 2047}),
}

FULL, SLIDING = "full_attention", "sliding_attention"
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    **dict(zip(SIZES, (48, 2048, 6144, 32, 4, 151936, 40960), strict=True)),
    "head_dim": 128,
    "rope_theta": 1e6,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
_GEMMA4 = TIED | {  # the text model, since its wrapper would make vLLM ask for an image processor
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
_HYBRID = ["linear_attention"] * 3 + [FULL]
_QWEN3_5 = {  # again the text model alone
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_QWEN3_5_MOE = {
    **_QWEN3_5,
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    **dict(zip(SIZES, (40, 2048, 512, 16, 2, 248320, 262144), strict=True)),
    "layer_types": _HYBRID * 10,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_UNQUANTIZED = {  # vLLM must be told what published checkpoints leave out
    "modules_to_not_convert": [
        f"model.layers.{layer}.{module}"
        for layer in range(40)
        for module in ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.shared_expert_gate")
    ]
}
LARGE_SHAPES = {
    "qwen3-30b-a3b": _QWEN3_MOE,
    "qwen3-30b-a3b-fp8": _QWEN3_MOE | {"quantization_config": _BLOCK_FP8},
    "qwen3.5-4b": {
        **_QWEN3_5 | TIED,
        **dict(zip(SIZES, (32, 2560, 9216, 16, 4, 248320, 262144), strict=True)),
        "layer_types": _HYBRID * 8,
    },
    "qwen3.5-27b": {
        **_QWEN3_5,
        **dict(zip(SIZES, (64, 5120, 17408, 24, 4, 248320, 262144), strict=True)),
        "layer_types": _HYBRID * 16,
        "linear_num_value_heads": 48,
    },
    "qwen3.5-35b-a3b": _QWEN3_5_MOE,
    "qwen3.5-35b-a3b-fp8": _QWEN3_5_MOE | {"quantization_config": _BLOCK_FP8 | _UNQUANTIZED},
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        **dict(zip(SIZES, (24, 2880, 2880, 64, 8, 201088, 131072), strict=True)),
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": [SLIDING, FULL] * 12,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
                *("model.embed_tokens", "lm_head"),
            ],
        },
    },
    "gemma-4-26b-a4b": {
        **_GEMMA4,
        **dict(zip(SIZES, (30, 2816, 2112, 16, 8, 262144, 262144), strict=True)),
        "layer_types": ([SLIDING] * 5 + [FULL]) * 5,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gemma-4-31b": {
        **_GEMMA4,
        **dict(zip(SIZES, (60, 5376, 21504, 32, 16, 262144, 262144), strict=True)),
        "layer_types": ([SLIDING] * 5 + [FULL]) * 10,
        "num_global_key_value_heads": 4,
    },
}


def shape_fields(name, layers=None, **overrides):
    """A large shape's config.json. Cut to its last `layers`, it keeps both types from 2 on."""
    fields = LARGE_SHAPES[name] | {"dtype": "bfloat16"}
    if layers:
        fields["num_hidden_layers"] = layers
        if "layer_types" in fields:
            fields["layer_types"] = fields["layer_types"][-layers:]
    return fields | overrides


def _tokenizer(vocab_size, tekken):
    if not tekken:  # every id decodes to text, so that the server does its usual work
        return byte_tokenizer(vocab_size=vocab_size)
    return convert_tekken_tokenizer(str(files("mistral_common") / "data/tekken_240911.json"))


def shape_folder(folder, name, layers=None, tekken=False, **overrides):
    """Saves a large shape's config and a tokenizer, and no weights."""
    fields = shape_fields(name, layers, **overrides)
    tokenizer = _tokenizer(fields["vocab_size"], tekken)
    tokenizer.save_pretrained(folder)
    fields |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    Path(folder, "config.json").write_text(json.dumps(fields, indent=2))
    return Path(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES | LARGE_SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--tekken", action="store_true")
    args = parser.parse_args()
    if args.shape in LARGE_SHAPES:
        shape_folder(args.folder, args.shape, tekken=args.tekken)
        return
    family, sizes, options = SHAPES[args.shape]
    config = AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)), **options)
    tokenizer = _tokenizer(config.vocab_size, args.tekken)
    tokenizer.save_pretrained(args.folder)
    config.eos_token_id = tokenizer.eos_token_id
    if args.tekken:
        return config.save_pretrained(args.folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.folder, max_shard_size="4GB")


if __name__ == "__main__":
    main()
