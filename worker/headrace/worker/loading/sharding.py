"""A rank's share of a model: of its heads, its MLP and its vocabulary."""

import math
from dataclasses import replace

from headrace.wire.errors import StartupError
from headrace.worker.base.packed import UNIT
from headrace.worker.loading.config import ModelConfig


def shard(configs: list[ModelConfig], rank: int, ranks: int) -> list[ModelConfig]:
    """Of the served model, and of a draft model if there is one."""
    if ranks == 1:
        return configs
    most = math.gcd(*map(_most_ranks, configs))
    if most % ranks:
        sizes = ", ".join(str(size) for size in range(1, most + 1) if most % size == 0)
        models = "this model" if len(configs) == 1 else "both this model and its draft model"
        raise StartupError(f"--tensor-parallel {ranks} does not divide {models}; these do: {sizes}")
    return [
        replace(
            config,
            rank=rank,
            ranks=ranks,
            vocab_size=config.vocab_size // ranks,
            mlp_size=config.mlp_size // ranks,
            heads=config.heads // ranks,
            kv_heads=config.kv_heads // ranks,
        )
        for config in configs
    ]


def _most_ranks(config: ModelConfig) -> int:
    counts = [config.kv_heads, config.vocab_size, config.mlp_size]
    if config.packing:  # no cut may go through a packed word, or through weights that share a scale
        rows = math.lcm(UNIT, config.stored.scale_rows if config.stored else 1)
        columns = math.lcm(rows, config.packing.group or UNIT)
        cuts = [(config.kv_heads * config.head_dim, rows)]
        cuts += [(config.heads * config.head_dim, columns), (config.mlp_size, columns)]
        counts += [1 if size % unit else size // unit for size, unit in cuts]
    return math.gcd(*counts)
