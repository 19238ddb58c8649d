"""Reads config.json. Importing transformers for it would add seconds to every start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.loading.quantization_config import read_stored
from headrace.worker.model import families
from headrace.worker.model.specs import ModelSpec

# Where quantizers kept their settings before config.json had a place for them.
_OLD_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    # Mistral has a window unless its config says null.
    fields = read_json(path, keeps_null=lambda key: key == "sliding_window")
    with _blaming(str(path)):
        spec = families.find(str(fields.get("model_type"))).model_spec(fields)
    source = f"{path}: quantization_config"
    quantization = fields.get("quantization_config") or fields.get("compression_config")
    for name, method in _OLD_QUANTIZATION_FILES.items():
        if not quantization and (folder / name).exists():
            source, quantization = str(folder / name), read_json(folder / name)
            quantization.setdefault("quant_method", method)
    if not quantization:
        return spec
    with _blaming(source):
        stored = read_stored(msgspec.convert(quantization, dict[str, Any]))
    return replace(spec, stored=stored, packing=stored.packing)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"{source}: {error}") from None
