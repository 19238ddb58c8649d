"""Reads config.json, quantization included. Importing transformers would add seconds to a start."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.base.packed import MXFP4, UNIT, DiskFormat, Layout, Packing
from headrace.worker.model import families
from headrace.worker.model.specs import ModelSpec

# Where quantizers kept their settings before config.json had a place for them.
_OLD_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# `headrace quantize` writes this into `meta`.
FORMAT_KEY, FORMAT_VERSION = "headrace_format", 1

# Where a null switches off what an absent key would switch on.
_NULLABLE = {
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "per_layer_config",
}
_BITS = (2, 3, 4, 8)
# These change what a layer computes, and may leave no tensor that would give them away.
_REFUSED = ("rotation", "adapter", "transform_config")


class _Groupwise(Struct, kw_only=True):
    """AWQ and GPTQ."""

    bits: int
    group_size: int = 128
    version: str = "gemm"
    format: str = ""
    checkpoint_format: str = ""
    zero_point: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    dynamic: dict[str, Any] = {}
    meta: dict[str, Any] = {}


class _Fp8(Struct, kw_only=True):
    fmt: str = "e4m3"
    weight_block_size: tuple[int, int] | None = None


class _Weights(Struct, frozen=True, kw_only=True):
    num_bits: int = 8
    type: str = "int"
    strategy: str = ""
    group_size: int = -1
    block_structure: tuple[int, int] | None = None
    actorder: str | bool = False


class _Scheme(Struct):
    weights: _Weights | None = None


class _Compressed(Struct, kw_only=True):
    format: str
    config_groups: dict[str, _Scheme]
    sparsity_config: dict[str, Any] = {}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    fields = read_json(path, keeps_null=_NULLABLE.__contains__)
    with _blaming(str(path)):
        spec = families.find(str(fields.get("model_type"))).model_spec(fields)
    source = f"{path}: quantization_config"
    quantization = fields.get("quantization_config") or fields.get("compression_config")
    if not quantization and isinstance(text := fields.get("text_config"), dict):
        quantization = text.get("quantization_config")  # where transformers looks next
    for name, method in _OLD_QUANTIZATION_FILES.items():
        if not quantization and (folder / name).exists():
            source, quantization = str(folder / name), read_json(folder / name)
            quantization.setdefault("quant_method", method)
    if not quantization:
        return spec
    with _blaming(source):
        stored = _read_format(msgspec.convert(quantization, dict[str, Any]))
        if stored.packing == MXFP4 and spec.family != "gpt_oss":
            raise ValueError("quant_method 'mxfp4' is not supported, except for gpt_oss")
        if stored.reordered and (spec.recurrent or any(layer.experts for layer in spec.layers)):
            raise ValueError(
                "activation order (desc_act, actorder) is not supported for experts or hybrids"
            )
    return replace(spec, stored=stored, packing=stored.packing)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"{source}: {error}") from None


def _read_format(fields: dict[str, Any]) -> DiskFormat:
    """Raises ValueError or ValidationError, naming the option that is not supported."""
    readers = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed, "fp8": _fp8}
    readers["mxfp4"] = lambda fields: DiskFormat(Layout.MXFP4_BLOCKS, MXFP4)
    method = str(fields.get("quant_method")).lower()
    _require("quant_method", method, readers)
    if option := next(filter(fields.get, _REFUSED), None):
        raise ValueError(f"{option} is not supported")
    return readers[method](fields)


def _awq(fields: dict[str, Any]) -> DiskFormat:
    old_names = {"w_bit": "bits", "q_group_size": "group_size"}
    saved = msgspec.convert({old_names.get(k, k): v for k, v in fields.items()}, _Groupwise)
    _require("AWQ version", (saved.format or saved.version).lower(), ["gemm"])
    _require("AWQ bits", saved.bits, [4])
    _require("zero_point", saved.zero_point, [True])
    return DiskFormat(Layout.AWQ, Packing(4, _group(saved.group_size)))


def _gptq(fields: dict[str, Any]) -> DiskFormat:
    saved = msgspec.convert(fields, _Groupwise)
    layouts = {"gptq": Layout.GPTQ, "gptq_v2": Layout.GPTQ_V2}
    name = (saved.checkpoint_format or saved.format or "gptq").lower()
    _require("checkpoint_format", name, layouts)
    _require("GPTQ bits", saved.bits, _BITS)
    _require("lm_head", saved.lm_head, [False])
    _require(FORMAT_KEY, saved.meta.get(FORMAT_KEY, FORMAT_VERSION), [FORMAT_VERSION])
    if any(changes and not rule.startswith("-:") for rule, changes in saved.dynamic.items()):
        raise ValueError("`dynamic` may only leave matrices out; those quantized must be alike")
    packing = Packing(saved.bits, _group(saved.group_size))
    reordered = bool(saved.desc_act and packing.group and not saved.static_groups)
    return DiskFormat(layouts[name], packing, reordered=reordered)


def _fp8(fields: dict[str, Any]) -> DiskFormat:
    saved = msgspec.convert(fields, _Fp8)
    _require("fmt", saved.fmt, ["e4m3"])
    rows, columns = saved.weight_block_size or (1, -1)
    return DiskFormat(Layout.BYTES, Packing(8, _group(columns), floating=True), max(rows, 1))


def _compressed(fields: dict[str, Any]) -> DiskFormat:
    saved = msgspec.convert(fields, _Compressed)
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    _require("format", saved.format, formats)
    _require("sparsity format", saved.sparsity_config.get("format", "dense"), ["dense"])
    schemes = {each.weights for each in saved.config_groups.values() if each.weights}
    if len(schemes) != 1:
        raise ValueError(f"config_groups has {len(schemes)} kinds of weights; one is supported")
    (weights,) = schemes
    _require("strategy", weights.strategy or "tensor", ["tensor", "channel", "group", "block"])
    rows, columns = weights.block_structure or (1, weights.group_size)
    if saved.format == "pack-quantized":
        _require("type", weights.type, ["int"])
        _require("num_bits", weights.num_bits, _BITS)
        packing = Packing(weights.num_bits, _group(columns))
        reordered = weights.actorder in (True, "group", "dynamic")
        return DiskFormat(Layout.PACKED_ROWS, packing, max(rows, 1), reordered)
    packing = Packing(8, _group(columns), floating=weights.type == "float")
    return DiskFormat(Layout.BYTES, packing, max(rows, 1))


def _group(size: int) -> int | None:
    if size != -1 and (size < 1 or size % UNIT):
        raise ValueError(f"group size {size} is not supported; -1 and multiples of {UNIT} are")
    return None if size == -1 else size


def _require(option: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ValueError(f"{option} {value!r:.80} is not supported; these are: {choices}")
