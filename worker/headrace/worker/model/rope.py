"""Rotary position embeddings (RoPE): their config, with its scalings, and the table of angles."""

import math
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

SCALINGS = ("default", "linear", "llama3", "longrope", "proportional", "yarn")

Share = Annotated[float, Meta(gt=0, le=1)]
_Factors = tuple[Annotated[float, Meta(gt=0)], ...]


class Rope(Struct, frozen=True, kw_only=True):
    """Fields are named as in config.json."""

    rope_type: str = "default"
    rope_theta: float
    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    partial_rotary_factor: Share = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    short_factor: _Factors = ()  # longrope: one for each frequency
    long_factor: _Factors = ()

    def width(self, head_dim: int) -> int:
        """How many of a head's features are paired. `proportional` pairs all, and turns some."""
        is_whole = self.rope_type == "proportional"
        return head_dim if is_whole else int(head_dim * self.partial_rotary_factor)


def rope_table(rope: Rope, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """float32 [positions, head_dim]: each position's cosines, then its sines."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.rope_type == "longrope":
        # Cached keys are already rotated, so one set of factors must serve every position.
        is_long = positions > rope.original_max_position_embeddings
        frequencies = frequencies / torch.tensor(rope.long_factor if is_long else rope.short_factor)
    else:
        kept = _unstretched_share(rope, frequencies)
        frequencies = frequencies * kept + frequencies / rope.factor * (1 - kept)
    if rope.rope_type == "proportional":
        frequencies[int(rope.partial_rotary_factor * head_dim // 2) :] = 0
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _amplitude(rope)


def _unstretched_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """For each frequency, 1 if it stays as trained and 0 if it is slowed by the whole factor."""
    context = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = context * frequencies / (2 * math.pi)
        span = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / span).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(context / (2 * math.pi * turns)) / math.log(rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, float(rope.rope_type == "default"))


def _amplitude(rope: Rope) -> float:
    growth = math.log(max(rope.factor, 1))
    if rope.rope_type == "yarn":
        return rope.attention_factor or 1 + 0.1 * growth
    if rope.rope_type == "longrope":
        trained = math.log(rope.original_max_position_embeddings)
        return rope.attention_factor or math.sqrt(1 + growth / trained)
    return 1.0


def merge_rope(*sections: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 saves `rope_parameters`, and model cards say to add `rope_scaling`."""
    merged: dict[str, Any] = {}
    for section in sections:
        kind = section.get("rope_type", section.get("type", "default"))
        stated = {key: value for key, value in section.items() if key not in ("type", "rope_type")}
        for key, value in (stated if kind == "default" else stated | {"rope_type": kind}).items():
            if merged.setdefault(key, value) != value:
                raise ValueError(f"rope_parameters and rope_scaling disagree on {key}; keep one")
    return merged


def read_rope(fields: dict[str, Any], theta: float, context_len: int, head_dim: int) -> Rope:
    unscaled = Rope(rope_theta=theta, original_max_position_embeddings=context_len)
    if "long_factor" in fields:  # which Phi-3's configs have also called "su" and "yarn"
        fields = fields | {"rope_type": "longrope"}
    rope = msgspec.convert(msgspec.structs.asdict(unscaled) | fields, Rope)
    if rope.rope_type not in SCALINGS:
        choices = ", ".join(SCALINGS)
        raise ValueError(f"RoPE scaling {rope.rope_type!r} is not supported; these are: {choices}")
    if (width := rope.width(head_dim)) % 2 or not width:
        raise ValueError(
            f"RoPE turns pairs, but head_dim and partial_rotary_factor give it {width}"
        )
    if rope.rope_type == "longrope":
        if {len(rope.short_factor), len(rope.long_factor)} != {pairs := width // 2}:
            raise ValueError(f"longrope needs {pairs} numbers each in short_factor and long_factor")
        if "factor" not in fields:
            factor = context_len / rope.original_max_position_embeddings
            return msgspec.structs.replace(rope, factor=factor)
    has_factor = "factor" in fields or rope.rope_type == "proportional"
    if rope.rope_type != "default" and not (has_factor and rope.factor > 0):
        raise ValueError(f"RoPE scaling {rope.rope_type!r} needs a factor above 0")
    return rope
