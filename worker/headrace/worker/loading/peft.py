"""Reads a folder that PEFT saved, and refuses by name whatever is more than plain LoRA."""

import logging
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.loading.checkpoint import FLOATS

log = logging.getLogger(__name__)

_CONFIG, _TENSORS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "lora_bias": "a bias",
    "trainable_token_indices": "training embeddings",
    "target_parameters": "adapting experts or other bare parameters",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT switches each variant on with a field named use_* or *_config. These few leave it plain.
_PLAIN_SWITCHES = ("use_rslora", "eva_config", "velora_config", "runtime_config")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# A decoder may have been trained alone, with its head, or in any layout of a multimodal wrapper.
_FACTOR = re.compile(
    r"(?P<path>(?:(?:model|language_model)\.)*(?P<module>layers\.\d+\..+))"
    r"\.lora_(?P<side>[AB])(?:\.default)?\.weight"
)
_Rank = Annotated[int, Meta(ge=1)]


class _Config(Struct):
    """With PEFT's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}


class Factors(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scaling: float


def read_factors(
    folder: Path, shapes: dict[str, tuple[int, int]], skipped: tuple[str, ...], most_rank: int
) -> dict[str, Factors]:
    """By module. `shapes` has the outputs and inputs of those that may be adapted."""
    try:
        return _read(folder.expanduser(), shapes, skipped, most_rank)
    except StartupError:
        raise
    except Exception as error:  # it would end a worker that has requests
        raise StartupError(f"the adapter cannot be read: {error!r:.300}") from None


def _read(
    folder: Path, shapes: dict[str, tuple[int, int]], skipped: tuple[str, ...], most_rank: int
) -> dict[str, Factors]:
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder")
    if not (folder / _CONFIG).is_file():
        # A Trainer saves its checkpoints one level down, and PEFT an adapter that has a name.
        inside = max(folder.glob(f"*/{_CONFIG}"), key=os.path.getmtime, default=None)
        why = f", but {inside.parent} has" if inside else ", so it is not a PEFT adapter"
        raise StartupError(f"{folder} has no {_CONFIG}{why}")
    config, path = _read_config(folder / _CONFIG), folder / _TENSORS
    if not path.is_file():
        why = f"; {_PICKLE} is a pickle, which is never loaded" * (folder / _PICKLE).exists()
        raise StartupError(f"{folder} has no {_TENSORS}{why}")
    try:
        with safe_open(path, framework="pt") as stored:
            return {
                module: _factors(stored, *found, shapes[module], config, most_rank)
                for module, found in _modules(stored.keys(), shapes, skipped).items()
            }
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or unreadable: {error}") from None
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from None


def _read_config(path: Path) -> _Config:
    fields = read_json(path)
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"{path}: peft_type {kind!r:.80} is not supported; only LORA is")
    if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise StartupError(
            f"{path}: init_lora_weights {start!r:.80} is not supported; if it changed the base "
            "model, convert the adapter with PEFT's path_initial_model_for_weight_conversion"
        )
    for name in filter(fields.get, fields):
        is_switch = name.startswith("use_") or name.endswith("_config")
        if name in _UNSUPPORTED or (is_switch and name not in _PLAIN_SWITCHES):
            what = _UNSUPPORTED.get(name, "this variant of LoRA")
            raise StartupError(f"{path}: {name!r:.80} is set, and {what} is not supported")
    try:
        config = msgspec.convert(fields, _Config)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _matches(pattern, "")
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"{path} has a bad rank, alpha or pattern: {error}") from None
    return config


def _modules(
    names: list[str], shapes: dict[str, tuple[int, int]], skipped: tuple[str, ...]
) -> dict[str, tuple[str, dict[str, str]]]:
    """For each module: its whole path, and its tensors' names by side."""
    modules: dict[str, tuple[str, dict[str, str]]] = {}
    unused = 0
    for name in names:
        # torch.compile puts its own name into the path.
        within = name.removeprefix("base_model.model.").replace("_orig_mod.", "")
        if within.startswith(skipped):
            unused += 1
            continue
        if not (match := _FACTOR.fullmatch(within)) or match["module"] not in shapes:
            raise ValueError(f"{name!r:.200} {_why_not(name)}")
        _, sides = modules.setdefault(match["module"], (match["path"], {}))
        if sides.setdefault(match["side"], name) != name:
            raise ValueError(f"{match['module']} has two tensors for lora_{match['side']}")
    if not modules:
        raise ValueError("no tensor adapts the text model")
    if unused:
        log.warning("%d of an adapter's tensors are for parts that text does not use", unused)
    return modules


def _why_not(name: str) -> str:
    if "embed_tokens" in name or "lm_head" in name:
        return "changes the embeddings or the head, which is not supported"
    if re.search(r"expert|router|_moe\.|mlp\.gate\.", name):
        return "changes experts or their router, which is not supported"
    if name.endswith("bias"):
        return "is a bias, which is not supported"
    return "is no LoRA factor of this model's attention or dense MLPs"


def _factors(
    stored: Any,
    path: str,
    sides: dict[str, str],
    shape: tuple[int, int],
    config: _Config,
    most_rank: int,
) -> Factors:
    rank = next((r for key, r in config.rank_pattern.items() if _matches(key, path)), config.r)
    alphas = (alpha for key, alpha in config.alpha_pattern.items() if _matches(key, path))
    if rank > most_rank:
        raise ValueError(f"{path} has rank {rank}, which is above --max-lora-rank {most_rank}")
    for side, expected in ("A", [rank, shape[1]]), ("B", [shape[0], rank]):
        if not (name := sides.get(side)):
            raise ValueError(f"{path} has no lora_{side}")
        if (found := stored.get_slice(name).get_shape()) != expected:
            raise ValueError(
                f"{name} has shape {found}, but this model and rank {rank} imply {expected}; "
                "is it for another base model?"
            )
        if (dtype := stored.get_slice(name).get_dtype()) not in FLOATS:
            raise ValueError(f"{name} is stored as {dtype}, not {' or '.join(FLOATS)}")
    scaling = next(alphas, config.lora_alpha) / (math.sqrt(rank) if config.use_rslora else rank)
    return Factors(stored.get_tensor(sides["A"]), stored.get_tensor(sides["B"]), scaling)


def _matches(pattern: str, path: str) -> bool:
    """A pattern must match the end of the path, from a dot on."""
    return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", path) is not None
