"""Adapters that PEFT itself makes, and its own model of each."""

import warnings

import torch

from tests.worker.engine import reference_model


def peft_adapter(base, folder, seed=0, dtype=torch.float32, model=None, **config):
    """Saves one whose B is not zero. Returns the model that PEFT loads from the folder."""
    from peft import LoraConfig, PeftModel, get_peft_model

    load = model or reference_model
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        trained = get_peft_model(load(base), config).requires_grad_(False)
        for name, tensor in trained.named_parameters():
            if "lora_B" in name:
                tensor.normal_(std=0.05)
        trained.to(dtype).save_pretrained(folder)
        return PeftModel.from_pretrained(load(base), folder).requires_grad_(False)
