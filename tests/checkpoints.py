"""Checkpoints for tests: tiny ones with random weights, and the real default model."""

import json
from copy import deepcopy
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "vocab_size": 320,  # beyond the tokenizer's 259, as real heads are
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 258,
}


# What each of the newer families adds to TINY, so that all its parts are at work.
_WINDOW, _EXPERTS = {"sliding_window": 21}, {"num_local_experts": 6, "num_experts_per_tok": 2}
_GEMMA4 = _WINDOW | {
    "num_hidden_layers": 3,
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 2.0,
}
VARIANTS = {
    "mixtral": ("mixtral", _EXPERTS | _WINDOW),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        _EXPERTS
        | _WINDOW
        | {"moe_intermediate_size": 32, "use_sliding_window": True, "num_hidden_layers": 4}
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "granitemoe": (
        "granitemoe",
        _EXPERTS
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
        | {"residual_multiplier": 0.4, "logits_scaling": 2.0},
    ),
    "gpt-oss": ("gpt_oss", _EXPERTS | _WINDOW | {"swiglu_limit": 1.0}),
    "gemma2": ("gemma2", _WINDOW | {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 1.0}),
    "gemma3": (
        "gemma3_text",
        _WINDOW
        | {"query_pre_attn_scalar": 24, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "phi4-mini": ("phi3", {"partial_rotary_factor": 0.75}),
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_HYBRID_EXPERTS = _HYBRID | {"num_experts": 6, "num_experts_per_tok": 2}
_HYBRID_EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID_EXPERTS),
    "qwen3-next": (
        "qwen3_next",
        _HYBRID_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
    ),
}


def real_checkpoint(name=REAL_MODEL):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def tiny_checkpoint(folder, family="qwen3", dtype="float32", shard_size="1GB", **overrides):
    """Saves a seeded model with a byte-level tokenizer. `overrides` are config fields."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | overrides))
    randomize(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def tiny_variant(folder, name, **overrides):
    family, fields = (VARIANTS | HYBRIDS)[name]
    return tiny_checkpoint(folder, family, **deepcopy(fields) | overrides)


def as_embedder(folder, pooling="lasttoken", normalize=True):
    """Makes a tiny checkpoint what Qwen3-Embedding is: a decoder alone, and a list of modules."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    bare = {name[6:]: each.clone() for name, each in tensors.items() if name.startswith("model.")}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate([*paths.items()][: 2 + normalize])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    modes = "cls_token mean_tokens max_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    config = {f"pooling_mode_{mode}": mode == pooling for mode in modes.split()}
    config |= {"word_embedding_dimension": len(bare["norm.weight"]), "include_prompt": True}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    return folder


def randomize(model, deviation=0.1):
    """Norms and scalars of 1, biases of 0 and experts that were left empty would hide faults."""
    import torch

    for name, tensor in model.state_dict().items():
        if name.endswith(".A_log"):  # some heads remember for long, and others forget at once
            tensor.copy_(torch.linspace(-7, 1, len(tensor))[torch.randperm(len(tensor))])
        elif tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        elif any(part in name for part in (".experts.", ".router.", ".gate.")):
            tensor.normal_(std=deviation)


def edit_config(folder, *dropped, **changed):
    fields = json.loads((folder / "config.json").read_text()) | changed
    fields = {name: value for name, value in fields.items() if name not in dropped}
    (folder / "config.json").write_text(json.dumps(fields))


def edit_tensors(folder, *dropped, **changed):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors") | changed
    tensors = {name: each.clone() for name, each in tensors.items() if name not in dropped}
    save_file(tensors, folder / "model.safetensors")


def byte_tokenizer(vocab_size=0):
    """Filled up to `vocab_size` with words that it can decode but never encodes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet += [f"Ġ{number}" for number in range(vocab_size - 256 - len(SPECIAL_TOKENS))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "a", "b", "▁a", "▁ab", "\ufffd"]


def piece_backend():
    """Like Llama 2's: a BOS, a mark for spaces, and bytes as a last resort."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    vocabulary = {piece: id for id, piece in enumerate(PIECES)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(PIECES[:3])
    return backend


def save_tokenizer(folder, backend, **settings):
    """Writes the two files as they are, with no class of transformers in between."""
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
