"""Writes random adapters for a model's shape, as PEFT would, and prints the flags that serve them.

python -m tests.bench.adapters MODEL_FOLDER OUT [--count 4] [--rank 16]
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from headrace.worker.loading.config import read_spec
from headrace.worker.loading.sharding import layer_parts, names_of
from headrace.worker.model.adapters import adapted_products


def random_adapter(model, folder, rank=16, seed=0, size=0.1):
    """On every module that may be adapted. For inputs of size 1, it adds outputs of `size`."""
    spec, draw, tensors = read_spec(model), torch.Generator().manual_seed(seed), {}
    for layer, parts in zip(spec.layers, layer_parts(spec, names_of(spec)), strict=True):
        for part in (part for each in adapted_products(spec, layer) for part in parts[each.name]):
            (outputs, inputs), name = part.shape, f"base_model.model.{part.module}"
            a = torch.randn(rank, inputs, generator=draw) / inputs**0.5
            b = torch.randn(outputs, rank, generator=draw) * size / rank**0.5
            tensors[f"{name}.lora_A.weight"] = a.bfloat16()
            tensors[f"{name}.lora_B.weight"] = b.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    for seed in range(args.count):
        folder = random_adapter(args.model, args.out / f"a{seed}", args.rank, seed)
        print(f"--lora {folder.name}={folder}", end=" ")


if __name__ == "__main__":
    main()
