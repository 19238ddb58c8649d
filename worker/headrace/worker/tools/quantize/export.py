"""Writes a quantized checkpoint in GPTQ's layout, with a file for each layer."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.base.packed import Packing, Quantized
from headrace.worker.loading.config import FORMAT_KEY, FORMAT_VERSION
from headrace.worker.loading.layouts import gptq_tensors
from headrace.worker.loading.sharding import layer_parts, names_of, stacked_rows
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Layer, Weights

_COPIED = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "generation_config.json", "LICENSE*", "NOTICE*"),
)


@contextmanager
def folder_appearing_whole(path: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files appear in `path` only if the block ends well."""
    try:
        if (existed := path.exists()) and (not path.is_dir() or any(path.iterdir())):
            raise StartupError(f"{path} already exists; name a new or empty folder")
        home = path if existed else path.resolve().parent
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=home) as private:
            (draft := Path(private, "draft")).mkdir()
            yield draft
            files = sorted(draft.iterdir(), key=lambda file: file.name == "config.json")
            for file in files:
                file.chmod(draft.stat().st_mode & 0o666)
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            if not existed:
                draft.rename(path.resolve())
                return
            # It may be a mount, or a shell's folder. Nothing loads it until config.json, the last.
            for file in files:
                file.rename(path / file.name)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write {path}: {error}") from None


class Export:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._folder, self._spec, self._names = folder, spec, names_of(spec)
        self._parts = layer_parts(spec, self._names)
        dtypes = {"float16": torch.float16, "float32": torch.float32}
        self._dtype = dtypes.get(spec.dtype, torch.bfloat16)
        self._weight_map: dict[str, str] = {}
        self._bytes = 0

    def add_layer(self, index: int, layer: Layer, matrices: dict[str, Quantized]) -> None:
        modules = partial(self._names.modules, index)
        floats = {f"{modules(name)[0]}.weight": norm.weight for name, norm in layer.norms.items()}
        packed = {}
        for field, parts in self._parts[index].items():
            bias = layer.linears[field].bias
            for (module, _, _), rows in stacked_rows(parts):
                for kind, tensor in gptq_tensors(matrices[field].rows(rows)).items():
                    packed[f"{module}.{kind}"] = tensor
                if bias is not None:
                    floats[f"{module}.bias"] = bias[rows]
        self._save(index, floats, packed)

    def finish(self, source: Path, weights: Weights, packing: Packing, method: str) -> None:
        names = self._names
        floats = {names.embedding: weights.embedding, names.final_norm: weights.final_norm.weight}
        if weights.head.weight is not weights.embedding:
            floats[names.head] = weights.head.dense
        tensors = {f"{module}.weight": each for module, each in floats.items()}
        self._save(len(weights.layers), tensors, {})
        index = {"metadata": {"total_size": self._bytes}, "weight_map": self._weight_map}
        self._write_json("model.safetensors.index.json", index)
        quantization = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": packing.bits,
            "group_size": packing.group,
            "desc_act": False,
            "sym": False,
            "meta": {FORMAT_KEY: FORMAT_VERSION, "headrace_method": method},
        }
        fields = read_json(source / "config.json", keeps_null=lambda _: True)
        self._write_json("config.json", fields | {"quantization_config": quantization})
        for file in (file for pattern in _COPIED for file in source.glob(pattern)):
            if file.is_file():
                shutil.copyfile(file, self._folder / file.name)

    def _save(self, shard: int, floats: dict[str, Tensor], packed: dict[str, Tensor]) -> None:
        tensors = packed | {k: v.to("cpu", self._dtype, copy=True) for k, v in floats.items()}
        name = f"model-{shard + 1:05}-of-{len(self._spec.layers) + 1:05}.safetensors"
        save_file(tensors, self._folder / name, {"format": "pt"})
        self._weight_map |= dict.fromkeys(tensors, name)
        self._bytes += sum(each.nbytes for each in tensors.values())

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n")
