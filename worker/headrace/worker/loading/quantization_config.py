"""Reads a checkpoint's quantization_config: which layout its matrices are in, and their packing."""

from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct

from headrace.worker.base.packed import UNIT, DiskFormat, Layout, Packing

# `headrace quantize` writes this into `meta`.
FORMAT_KEY, FORMAT_VERSION = "headrace_format", 1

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


class _Scheme(Struct):
    weights: _Weights | None = None


class _Compressed(Struct, kw_only=True):
    format: str
    config_groups: dict[str, _Scheme]
    sparsity_config: dict[str, Any] = {}


def read_stored(fields: dict[str, Any]) -> DiskFormat:
    """Raises ValueError or ValidationError, naming the option that is not supported."""
    readers = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed, "fp8": _fp8}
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
    if any(not rule.startswith("-:") for rule in saved.dynamic):
        raise ValueError("`dynamic` may only leave matrices out; those quantized must be alike")
    return DiskFormat(layouts[name], Packing(saved.bits, _group(saved.group_size)))


def _fp8(fields: dict[str, Any]) -> DiskFormat:
    saved = msgspec.convert(fields, _Fp8)
    _require("fmt", saved.fmt, ["e4m3"])
    rows, columns = saved.weight_block_size or (1, -1)
    return DiskFormat(Layout.BYTES, Packing(8, _group(columns), fp8=True), max(rows, 1))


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
        return DiskFormat(
            Layout.PACKED_ROWS, Packing(weights.num_bits, _group(columns)), max(rows, 1)
        )
    packing = Packing(8, _group(columns), fp8=weights.type == "float")
    return DiskFormat(Layout.BYTES, packing, max(rows, 1))


def _group(size: int) -> int | None:
    if size != -1 and (size < 1 or size % UNIT):
        raise ValueError(f"group size {size} is not supported; -1 and multiples of {UNIT} are")
    return None if size == -1 else size


def _require(option: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ValueError(f"{option} {value!r:.80} is not supported; these are: {choices}")
