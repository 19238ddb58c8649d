"""Finds a checkpoint's folder, and downloads it from the hub if need be."""

import io
import logging
import subprocess
import sys
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from headrace.wire.child import Launch
from headrace.wire.draft_heads import MTP, is_dflash
from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.wire.settings import NGRAM, EngineSettings

log = logging.getLogger(__name__)

# No pickle and no code is fetched. Subfolders and "consolidated" files repeat the weights.
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_WEIGHTS = "*.safetensors"
_UNWANTED_FILES = ["*/*", "consolidated*", "adapter_model*"]
_MODULE_FILES = ["*/config.json"]  # sentence-transformers keeps each module in a subfolder
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_PROGRESS_EVERY_S = 5


def resolve_checkpoint(
    model: str, revision: str | None, settings: EngineSettings, is_draft: bool = False
) -> Path:
    """`model` is a folder or a hub name. Weights are downloaded only if they can be served."""
    folder = Path(model).expanduser()
    if is_local := folder.is_dir():
        if revision is not None:
            raise StartupError(f"--revision applies to a hub name, but {model} is a folder")
    elif folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"{model} is not a folder")
    else:
        log.info("fetching the checkpoint", extra={"model": model})
        folder = _download(model, revision, _SMALL_FILES)
        if (folder / "modules.json").exists():
            _download(model, folder.name, _MODULE_FILES, unwanted=[])
    has_adapter = any((folder / name).exists() for name in _ADAPTER_FILES)
    if not (folder / "config.json").is_file():
        hint = ": it is an adapter, so serve its base model with --lora" if has_adapter else ""
        raise StartupError(f"{model} has no config.json{hint}")
    if is_draft:
        is_dflash(folder)  # which refuses other heads, whatever files their weights are in
    if has_adapter:
        log.warning("the adapter in %s is not applied; to serve it, name it with --lora", model)
    if settings.random_weights:
        return folder.absolute()
    if not is_local and not _has_all_weights(folder):
        _check_support(folder, settings)
        # A snapshot is named after its commit, and the branch may have moved since.
        _download(model, folder.name, [_WEIGHTS])
    if not any(folder.glob(_WEIGHTS)):
        raise StartupError(f"{model} has no .safetensors files; other formats are not loaded")
    return folder.absolute()


def resolve_draft(settings: EngineSettings) -> Path | None:
    if settings.speculate in (None, NGRAM, MTP):
        return None
    try:
        own = replace(settings, quantization=None, speculate=None)
        return resolve_checkpoint(settings.speculate, None, own, is_draft=True)
    except StartupError as error:
        raise StartupError(
            f"--speculate takes {NGRAM}, {MTP}, a model or a head: {error}"
        ) from None


def _has_all_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    if index.exists() and isinstance(shards := read_json(index).get("weight_map"), dict):
        return all((folder / name).exists() for name in set(map(str, shards.values())))
    return any(folder.glob(_WEIGHTS))


def _check_support(folder: Path, settings: EngineSettings) -> None:
    """Only the worker knows what it can serve, and this process must not import torch."""
    log.info("checking that the model is supported")
    launch = Launch(settings=settings, checkpoint=str(folder))
    command = launch.command("headrace.worker.preflight")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise StartupError(f"the worker failed while checking {folder}: {cause}")
    if refusal := done.stdout.strip():
        raise StartupError(refusal)


def _download(
    name: str, revision: str | None, patterns: list[str], unwanted: list[str] = _UNWANTED_FILES
) -> Path:
    # Imported here because a local folder should not wait for them.
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class LoggedProgress(tqdm):  # type: ignore[type-arg]
        """Progress as log lines, for when stderr is not a terminal."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.update(mininterval=_PROGRESS_EVERY_S, delay=_PROGRESS_EVERY_S)
            options.update(disable=False, leave=False, file=io.StringIO())
            super().__init__(*args, **options)

        def display(self, *args: Any, **options: Any) -> None:
            if self.unit == "B" and self.n:
                log.info("downloading", extra={"bytes": self.n, "total_bytes": self.total})

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=unwanted,
            tqdm_class=None if sys.stderr.isatty() else LoggedProgress,
        )
    except Exception as error:  # the hub's client, its HTTP library and the disk each have theirs
        cause = " ".join(str(error).split())
        raise StartupError(f"{name} is not a folder, and downloading it failed: {cause}") from None
    return Path(folder)
