"""What the training of both heads shares: the command line, and a loop that can be resumed."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SAVE_EVERY = 50  # steps


def arguments(description, steps):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="for the checkpoint and its held-out prompts")
    parser.add_argument("work", type=Path, help="for what lets an interrupted run go on")
    parser.add_argument("--steps", type=int, default=steps)
    parsed = parser.parse_args()
    for folder in (parsed.folder, parsed.work):
        folder.mkdir(parents=True, exist_ok=True)
    return parsed


def train(module, losses, steps, rate, work):
    """Minimizes the sum of `losses()`, which draws its batch from torch's seeded generator."""
    file, done = work / "weights.safetensors", 0
    named = dict(module.named_parameters())
    if file.exists():  # Adam's moments start again, which costs a few steps.
        saved = load_file(file)
        done = saved.pop("steps").item()
        module.load_state_dict(saved, strict=False)
    optimizer = torch.optim.AdamW(named.values(), rate, (0.9, 0.95), weight_decay=0.02, fused=True)
    recent = []
    for step in range(done, steps):
        torch.manual_seed(step)
        warm, cool = (1 + step - done) / 40, 2 * (1 - step / steps)
        optimizer.param_groups[0]["lr"] = rate * min(warm, 1, cool)
        parts = losses()
        parts.sum().backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        recent.append(parts.detach())
        if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps:
            save_file(named | {"steps": torch.tensor(step + 1)}, work / "partial")
            (work / "partial").rename(file)
            means = " ".join(f"{loss:.3f}" for loss in torch.stack(recent).mean(dim=0))
            print(f"Step {step + 1} of {steps}: losses {means}", flush=True)
            recent.clear()


def save_prompts(folder, kinds):
    """`kinds` has a list of prompts, as token ids, for each description."""
    (folder / "held_out.json").write_text(json.dumps(kinds))


def load_prompts(folder):
    return json.loads((folder / "held_out.json").read_text())
