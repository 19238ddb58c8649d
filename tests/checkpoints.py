"""Checkpoints for tests: tiny ones with random weights, and the real default model."""

import json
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


def real_checkpoint():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"]))


def tiny_checkpoint(folder, family="qwen3", dtype="float32", shard_size="1GB", **overrides):
    """Saves a seeded model with a byte-level tokenizer. `overrides` are config fields."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | overrides))
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)  # norms of 1 and biases of 0 hide faults
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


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
