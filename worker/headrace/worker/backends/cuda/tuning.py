"""Which kernel runs each step of a model on a card: the defaults, or what `headrace tune` found."""

import re
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from headrace.wire.errors import StartupError
from headrace.wire.text_file import UnreadableText, read_text
from headrace.worker.base.disk_cache import cache_folder, write_atomically
from headrace.worker.kernels.gemm import matvec
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Schedule
from headrace.worker.kernels.runtime.target import HOPPER, Target
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import DeltaNetSpec, Epilogue, LayerSpec, ModelSpec, Product

_LARGE_MATRIX, _BRIEF_MATRIX = 8 << 20, 10 << 20  # weights, of two bytes each


class Tuning(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    # By the most tokens in the batch, then by product. None is the general kernel.
    schedules: dict[int, dict[str, Schedule | None]]
    attention: Literal["headrace", "flashinfer"] = "headrace"
    attention_part_tokens: Annotated[int, Meta(ge=16, le=1 << 20)] = 64
    # Whether the GEMM takes the products at 9 to 16 tokens, if it has tiles for them all.
    short_gemm: bool | UnsetType = UNSET


def default_tuning(spec: ModelSpec, target: Target = HOPPER) -> Tuning:
    def schedule(each: Product, tokens: int) -> Schedule | None:
        usual = matvec.default_schedule(each, tokens, target)
        # A hybrid's mixer is brief, and so is a small product behind it. Its prefetch holds up the
        # next one's ring, which cost Qwen3.5-4B 2% of a step, and gained its 35B nothing.
        is_brief = each.epilogue is Epilogue.ADD and _weights(each) <= _BRIEF_MATRIX
        if usual and spec.recurrent and is_brief and tokens == min(TOKEN_SIZES):
            return replace(usual, l2_kib=0)
        return usual

    products = spec.distinct_products
    by_tokens = {n: {each.name: schedule(each, n) for each in products} for n in TOKEN_SIZES}
    return Tuning(schedules=by_tokens, short_gemm=_suits_short_gemm(spec))


def _suits_short_gemm(spec: ModelSpec) -> bool:
    """It was measured to win with large matrices that have only a mixer between them."""
    if spec.ranks > 1 or isinstance(spec, DraftHeadSpec):
        return False
    if any(layer.experts or layer.post_norms for layer in spec.layers):
        return False
    return all(_weights(each) >= _LARGE_MATRIX for each in spec.distinct_products)


def _weights(each: Product) -> int:
    return each.outputs * each.inputs


def tuning_path(spec: ModelSpec, card: str, target: Target = HOPPER) -> Path:
    """Checkpoints of one shape and packing share their results."""
    sizes = [spec.hidden_size, *chain(*dict.fromkeys(map(_sizes, spec.layers)))]
    name = "-".join([*re.findall(r"\w+", card), *map(str, sizes), str(spec.vocab_size)])
    name += f"-{spec.packing}" if spec.packing else ""
    if any(layer.unquantized for layer in spec.layers):  # they have other products
        dense = [each.name for each in spec.distinct_products if not each.packing]
        name += "-".join(["-dense", *dense])
    name += "-draft-head" if isinstance(spec, DraftHeadSpec) else ""  # it has other products
    name += "" if target == HOPPER else "-portable"
    return cache_folder() / "tuning" / f"{name}.json"


def _sizes(layer: LayerSpec) -> tuple[int, ...]:
    mixer, experts = layer.mixer, layer.experts
    of_mlp = [layer.mlp.size] if layer.mlp else []
    of_experts = [len(experts.held), experts.each.size] if experts else []
    if isinstance(mixer, DeltaNetSpec):
        return *of_mlp, *of_experts, mixer.value_heads, mixer.key_heads, mixer.value_dim
    return *of_mlp, *of_experts, mixer.heads, mixer.kv_heads, mixer.head_dim


def read_tuning(spec: ModelSpec, path: Path, target: Target = HOPPER) -> Tuning:
    try:
        tuning = msgspec.json.decode(read_text(path), type=Tuning)
        for tokens, each in product(TOKEN_SIZES, spec.distinct_products):
            schedules, what = tuning.schedules.get(tokens, {}), f"{each.name} at {tokens} tokens"
            if each.name not in schedules:
                raise ValueError(f"it has no schedule for {what}")
            schedule = schedules[each.name]
            if schedule and schedule.split not in matvec.splits_that_fit(each, tokens, target):
                raise ValueError(f"{what} cannot be split {schedule.split} ways")
    except (UnreadableText, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"{path}: {error}; delete it, or run `headrace tune` again") from error
    return tuning


def write_tuning(tuning: Tuning, path: Path) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")
