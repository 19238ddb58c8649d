"""Reads what sentence-transformers saves beside a checkpoint, and refuses what we cannot honour."""

import sys
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.wire.plan import Pooling
from headrace.wire.text_file import read_text

Config = TypeVar("Config", bound=Struct)

_KINDS = ["Transformer", "Pooling", "Normalize"]  # the last is optional
_POOLINGS = {
    "lasttoken": Pooling.LAST_TOKEN,
    "mean": Pooling.MEAN,
    "weightedmean": Pooling.WEIGHTED_MEAN,
}
_SWITCH = "pooling_mode_"  # older folders have a switch for each mode
# By file: options that must be absent, or have this value.
_FIXED: dict[str, dict[str, Any]] = {
    "config.json": {"is_causal": True, "use_bidirectional_attention": False},
    "sentence_bert_config.json": {
        "transformer_task": "feature-extraction",
        "do_lower_case": False,
        **{f"{each}_args": {} for each in ("model", "tokenizer", "config")},
        **{f"{each}_kwargs": {} for each in ("model", "processor", "processing", "config")},
    },
    "config_sentence_transformers.json": {"truncate_dim": None},
}
_FIXED_IN_NORMALIZE = {f"module_{each}_name": "sentence_embedding" for each in ("input", "output")}


class Modules(NamedTuple):
    pooling: Pooling
    normalizes: bool
    prefix: str  # the default prompt, which goes before each text
    max_tokens: int


class _Module(Struct):
    type: str
    path: str = ""


class _Model(Struct):
    auto_map: dict[str, Any] = {}


class _Transformer(Struct):
    max_seq_length: int | None = None
    modality_config: dict[str, Any] = {}


class _Tokenizer(Struct):
    model_max_length: float = sys.maxsize  # transformers writes 1e30 for no limit


class _Pooling(Struct):
    pooling_mode: str | list[str] = []
    include_prompt: bool = True


class _Prompts(Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str = ""


def read_modules(folder: Path) -> Modules:
    """Raises a StartupError that names the obstacle."""
    _, pooling_folder, *normalizing = _module_folders(folder)
    for name, options in _FIXED.items():
        _require(folder / name, options)
    for each in normalizing:
        _require(each / "config.json", _FIXED_IN_NORMALIZE)
    if "AutoModel" in _read(path := folder / "config.json", _Model).auto_map:
        raise StartupError(f"{path}: auto_map names code for the model, which is never run")
    transformer = _read(path := folder / "sentence_bert_config.json", _Transformer)
    if "message" in transformer.modality_config:
        raise StartupError(f"{path}: modality_config makes chats of texts, which is not supported")
    # Newer folders keep their max_seq_length with the tokenizer.
    tokenizer = _read(folder / "tokenizer_config.json", _Tokenizer)
    most = transformer.max_seq_length or int(min(tokenizer.model_max_length, sys.maxsize))
    prefix = _default_prompt(folder / "config_sentence_transformers.json")
    pooling = _pooling(pooling_folder / "config.json")
    return Modules(pooling, bool(normalizing), prefix, most)


def _module_folders(folder: Path) -> list[Path]:
    if not (path := folder / "modules.json").exists():
        raise StartupError("its folder has no modules.json, and so names no pooling")
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.DecodeError as error:
        raise StartupError(f"{path}: {error}") from None
    for index, module in enumerate(modules):
        package, kind = module.type.partition(".")[0], module.type.rpartition(".")[2]
        if package != "sentence_transformers" or [kind] != _KINDS[index : index + 1]:
            raise StartupError(
                f"{path}: the module {module.type!r:.80} is not supported there; "
                "only Transformer, Pooling and Normalize are, in that order"
            )
        # The weights are read from the folder itself, and nothing from outside it.
        is_inside = Path(module.path).name == module.path != ".."
        if not is_inside or (kind == "Transformer" and module.path):
            raise StartupError(f"{path}: the path {module.path!r:.80} of {kind} is not supported")
    if len(modules) < 2:
        raise StartupError(f"{path} names no pooling")
    return [folder / module.path for module in modules]


def _default_prompt(path: Path) -> str:
    config = _read(path, _Prompts)
    # sentence-transformers has these two even where the file lacks them.
    prompts = {"": "", "query": "", "document": ""} | config.prompts
    if (name := config.default_prompt_name) not in prompts:
        raise StartupError(f"{path}: default_prompt_name {name!r:.80} is not among the prompts")
    return prompts[name]


def _pooling(path: Path) -> Pooling:
    switched = [key for key, value in read_json(path).items() if key.startswith(_SWITCH) and value]
    old = [key.removeprefix(_SWITCH).removesuffix("_tokens") for key in switched]
    config = _read(path, _Pooling)
    named = config.pooling_mode or old or "mean"  # which is sentence-transformers' default
    mode = named if isinstance(named, str) else " with ".join(named)
    if mode not in _POOLINGS:
        choices = ", ".join(_POOLINGS)
        raise StartupError(f"{path}: pooling {mode!r:.80} is not supported; these are: {choices}")
    if not config.include_prompt and _POOLINGS[mode] is not Pooling.LAST_TOKEN:
        raise StartupError(f"{path}: include_prompt = false is not supported for a mean")
    return _POOLINGS[mode]


def _require(path: Path, options: dict[str, Any]) -> None:
    fields = read_json(path) if path.exists() else {}
    for option, supported in options.items():
        if (value := fields.get(option, supported)) != supported:
            raise StartupError(f"{path}: {option} = {value!r:.80} is not supported")


def _read(path: Path, kind: type[Config]) -> Config:
    try:
        return msgspec.convert(read_json(path) if path.exists() else {}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}") from None
