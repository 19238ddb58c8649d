"""Records a model's greedy answers, with the hidden states that a DFlash head is trained on."""

import random
from itertools import groupby

import torch
from safetensors.torch import load_file, save_file

_BATCH, _LIKELIEST = 96, 8


def record(model, prompts, layers, length, most_batches, folder):
    """Saves a file for each batch, and skips those that an earlier run has saved."""
    folder.mkdir(parents=True, exist_ok=True)
    batches = []
    for _, alike in groupby(sorted(prompts, key=len), len):  # so that none needs padding
        alike = [*alike]
        count = -(-len(alike) // _BATCH)
        batches += [alike[at::count] for at in range(count)]
    random.Random(0).shuffle(batches)
    del batches[most_batches:]
    shared = [len({*column}) == 1 for column in zip(*prompts, strict=False)].index(False)
    for at, batch in enumerate(batches):
        if not (file := folder / f"{at:03}.safetensors").exists():
            tokens = torch.tensor(batch, device=model.device)
            save_file(_answer(model, tokens, shared, layers, length), folder / "partial")
            (folder / "partial").rename(file)
            print(f"Answered batch {at + 1} of {len(batches)}", flush=True)


def recorded(folder, device):
    return [load_file(file, str(device)) for file in sorted(folder.glob("*.safetensors"))]


@torch.no_grad()
def _answer(model, tokens, shared, layers, length):
    def read(new, cache):
        output = model(new, past_key_values=cache, output_hidden_states=True, logits_to_keep=1)
        tapped = torch.cat([output.hidden_states[layer + 1] for layer in layers], dim=-1)
        states.append(tapped.bfloat16().expand(len(tokens), -1, -1))
        return output

    states, likeliest = [], []
    cache = read(tokens[:1, :shared], None).past_key_values
    cache.batch_repeat_interleave(len(tokens))
    new = tokens[:, shared:]
    for _ in range(length):
        likeliest.append(read(new, cache).logits.topk(_LIKELIEST))
        new = likeliest[-1].indices[..., 0]
        tokens = torch.cat([tokens, new], dim=1)
    return {
        "tokens": tokens,
        "states": torch.cat(states, dim=1),  # of every token but the last
        "likeliest": torch.cat([each.indices for each in likeliest], dim=1),
        "logits": torch.cat([each.values for each in likeliest], dim=1),
    }
