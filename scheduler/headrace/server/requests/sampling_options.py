"""The sampling options: their ranges, and their defaults from generation_config.json."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json

log = logging.getLogger(__name__)

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# NaN fails every comparison, so it is outside each of these.
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("finite and at least 0", lambda value: 0 <= value <= _FLOAT32_MAX),
    "top_k": ("at least 0", lambda value: value >= 0),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("finite and above 0", lambda value: 0 < value <= _FLOAT32_MAX),
    "presence_penalty": ("from -2 to 2", lambda value: -2 <= value <= 2),
    "frequency_penalty": ("from -2 to 2", lambda value: -2 <= value <= 2),
}
_UNUSED_IF_GREEDY = ("temperature", "top_k", "top_p", "min_p")


def check_ranges(options: dict[str, Any]) -> None:
    """Raises a ValueError that begins with the option's name."""
    for name, (allowed, holds) in _RANGES.items():
        if not holds(options[name]):
            raise ValueError(f"{name} must be {allowed}, not {options[name]:g}")


class GenerationConfig(msgspec.Struct, frozen=True):
    """The part of generation_config.json that stands in for a request's unset fields."""

    do_sample: bool = True
    temperature: float = 1.0
    top_k: Annotated[int, msgspec.Meta(lt=1 << 31)] = 0  # here -1 is off, too
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    eos_token_id: int | list[int] | None = None

    def __post_init__(self) -> None:
        check_ranges(self.defaults)

    def eos_ids(self, tokenizers: int | None) -> set[int]:
        """A fine-tune often names its end of turn in the tokenizer alone."""
        own = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        return {id for id in (tokenizers, *own) if id is not None}

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RANGES} | {
            "temperature": self.temperature if self.do_sample else 0.0,
            "top_k": 0 if self.top_k == -1 else self.top_k,
        }


def read_generation_config(folder: Path) -> GenerationConfig:
    file, model_file = folder / "generation_config.json", folder / "config.json"
    own = _without_unused_mistakes(read_json(file), file) if file.exists() else {}
    config = _convert(own, file)
    if "eos_token_id" in own:
        return config
    fields = read_json(model_file)
    if isinstance(text := fields.get("text_config"), dict):  # a multimodal wrapper
        fields = text | fields
    return _convert({**own, "eos_token_id": fields.get("eos_token_id")}, model_file)


def _without_unused_mistakes(values: dict[str, Any], file: Path) -> dict[str, Any]:
    """Greedy checkpoints ship values such as `top_p: 0`, which transformers never looks at."""
    rest, bad = {**values}, []
    for name in filter(values.__contains__, _UNUSED_IF_GREEDY):
        try:
            _convert({name: values[name]}, file)
        except StartupError:
            bad.append(name)
            del rest[name]
    defaults = _convert(rest, file).defaults
    if not bad or not (defaults["temperature"] == 0 or defaults["top_k"] == 1):
        return values
    log.warning("%s is greedy, so its invalid %s is ignored", file, " and ".join(bad))
    return rest


def _convert(values: dict[str, Any], file: Path) -> GenerationConfig:
    try:
        return msgspec.convert(values, GenerationConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file}: {error}") from None
