"""Trains a small `qwen3_5` model together with its MTP head, on Python's standard library.

python -m tests.bench.heads.mtp FOLDER WORK
"""

import json
import random
import re
import sysconfig
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.bench.heads import training
from tests.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS
from tests.heads import MtpHead

SHAPE = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
}
_ROWS, _LENGTH = 8, 128  # of a step
_HELD_OUT, _PROMPTS = 16, 120  # modules, and prompts from them
_PROMPT_LENGTH = 72  # A shorter one would leave no snapshot in the prefix cache.


def main(folder, work, steps):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [file.read_text("utf-8") for file in files]
    random.Random(0).shuffle(texts)
    seen, held_out = texts[_HELD_OUT:], texts[:_HELD_OUT]
    tokenizer = _tokenizer(seen)
    corpus = torch.tensor([id for ids in tokenizer(seen).input_ids for id in ids])
    windows = corpus.to(training.DEVICE).unfold(0, _LENGTH + 1, 1)

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", eos_token_id=tokenizer.eos_token_id, **SHAPE)
    model = AutoModelForCausalLM.from_config(config)
    head = MtpHead(model)
    both = nn.ModuleList([model, head]).to(training.DEVICE)

    def losses():
        return _losses(model, head, windows[torch.randint(len(windows), (_ROWS,))])

    training.train(both, losses, steps, 4e-3, work)
    both.bfloat16()
    _save(folder, model, head)
    tokenizer.save_pretrained(folder)
    training.save_prompts(folder, {"unseen modules": _prompts(tokenizer, held_out, seen)})


def _losses(model, head, tokens):
    states = head.states(model, tokens[:, :-1])
    logits = model.lm_head(states)
    guessed = head(model, states[:, :-1], tokens[:, 1:-1])
    # A draft is right if it is the model's token, whatever the text has.
    drafted = model.lm_head(guessed).flatten(0, 1), logits[:, 1:].argmax(dim=-1).flatten()
    return torch.stack(
        [
            F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()),
            0.1 * F.cross_entropy(*drafted),
            # Later drafts start from the head's output, so it has to resemble the model's state.
            0.1 * F.smooth_l1_loss(guessed, states[:, 1:].detach()),
        ]
    )


def _tokenizer(texts):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SHAPE["vocab_size"],
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def _prompts(tokenizer, held_out, seen):
    """The beginnings of functions, less any that a module of the training has too."""
    starts = [(text, match.start()) for text in held_out for match in re.finditer(r"\bdef ", text)]
    random.Random(0).shuffle(starts)
    prompts = {}
    for text, start in starts:
        ids = tokenizer.encode(text[start : start + 1000])[:_PROMPT_LENGTH]
        prompt = tokenizer.decode(ids)
        if len(ids) == _PROMPT_LENGTH and not any(prompt in each for each in seen):
            prompts[prompt] = ids
    return [*prompts.values()][:_PROMPTS]


def _save(folder, model, head):
    """Laid out as Qwen3.5 is published, less the vision tower."""
    tensors = model.model.state_dict(prefix="model.language_model.")
    tensors |= head.state_dict(prefix="mtp.")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.config.dtype = torch.bfloat16
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": model.config.to_diff_dict(),
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main(**vars(training.arguments(__doc__, steps=2000)))
