"""Which kernel runs each step of a model on a card: the defaults, or what `headrace tune` found."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.wire.errors import StartupError
from headrace.wire.text_file import UnreadableText, read_text
from headrace.worker.base.disk_cache import cache_folder, write_atomically
from headrace.worker.kernels.gemm.matvec import (
    TOKEN_SIZES,
    Schedule,
    default_schedule,
    splits_that_fit,
)
from headrace.worker.kernels.gemm.product import Epilogue, Product
from headrace.worker.loading.config import ModelConfig


class Tuning(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    # By the most tokens in the batch, then by product. None is the general kernel.
    schedules: dict[int, dict[str, Schedule | None]]
    attention: Literal["headrace", "flashinfer"] = "headrace"
    attention_part_tokens: Annotated[int, Meta(ge=16, le=1 << 20)] = 64


def products(config: ModelConfig) -> list[Product]:
    hidden, eps = config.hidden_size, config.norm_eps
    of_a_layer = [
        Product("qkv", Epilogue.STORE, config.qkv_size, hidden, eps, config.qkv_bias),
        Product("out", Epilogue.ADD, hidden, config.heads * config.head_dim, eps),
        Product("gate_up", Epilogue.SWIGLU, 2 * config.mlp_size, hidden, eps),
        Product("down", Epilogue.ADD, hidden, config.mlp_size, eps),
    ]
    head = Product("head", Epilogue.LOGITS, config.vocab_size, hidden, eps)
    return [*(replace(each, packing=config.packing) for each in of_a_layer), head]


def default_tuning(config: ModelConfig) -> Tuning:
    return Tuning(
        schedules={
            tokens: {each.name: default_schedule(each, tokens) for each in products(config)}
            for tokens in TOKEN_SIZES
        }
    )


def tuning_path(config: ModelConfig, card: str) -> Path:
    """Checkpoints of one shape and packing share their results."""
    sizes = config.hidden_size, config.mlp_size, config.heads, config.kv_heads, config.head_dim
    name = "-".join([*re.findall(r"\w+", card), *map(str, sizes), str(config.vocab_size)])
    name += f"-{config.packing}" if config.packing else ""
    return cache_folder() / "tuning" / f"{name}.json"


def read_tuning(config: ModelConfig, path: Path) -> Tuning:
    try:
        tuning = msgspec.json.decode(read_text(path), type=Tuning)
        for tokens in TOKEN_SIZES:
            for product in products(config):
                _check_schedule(tuning, product, tokens)
    except (UnreadableText, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"{path}: {error}; delete it, or run `headrace tune` again") from error
    return tuning


def write_tuning(tuning: Tuning, path: Path) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")


def _check_schedule(tuning: Tuning, product: Product, tokens: int) -> None:
    schedules = tuning.schedules.get(tokens, {})
    if product.name not in schedules:
        raise ValueError(f"it has no schedule for {product.name} at {tokens} tokens")
    schedule = schedules[product.name]
    if schedule and schedule.split not in splits_that_fit(product, tokens):
        raise ValueError(f"{product.name} at {tokens} tokens cannot be split {schedule.split} ways")
