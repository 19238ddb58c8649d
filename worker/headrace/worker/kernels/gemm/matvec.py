"""Specializes matvec.cu to one product of the model, one batch size and one card."""

import math
from functools import cache
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.packed import UNIT, Packed, Packing
from headrace.worker.kernels.runtime.nvrtc import Argument, Defines, Kernel
from headrace.worker.kernels.runtime.target import HALF_SM_BYTES, HOPPER, Target
from headrace.worker.model.adapters import FEW_TOKENS, TILE_TOKENS, Routes, Stack
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear, Norm

TOKEN_SIZES = (8, 16)
Split = Literal[1, 2, 4, 8]
SPLITS: tuple[Split, ...] = (1, 2, 4, 8)

Kib = Annotated[int, Meta(ge=0, le=1024)]

_THREADS = 256
_WARPS = 8
_REGISTERS_FOR_X = 80
_REGISTERS_FOR_X_ALONE = 168  # without PDL, where a block has its multiprocessor to itself
_MOST_PASSES = 8
_MOST_PASSES_UNSPLIT = 32  # without clusters
_MOST_WAITING_SUMS = 160  # in shared memory; each is of a pair of rows over one slice
_MOST_TILE_RESULTS = 32  # bands times tokens
_USUAL_STAGE_UNITS = 5
_DENSE = Packing(16)


class Schedule(Struct, frozen=True, forbid_unknown_fields=True):
    """How a product is laid on the card. It changes speed and the order of sums, nothing else."""

    split: Split  # blocks that share the columns of a row
    stage_units: Annotated[int, Meta(ge=1, le=10)]  # a stage of the ring is 4 KiB times this
    lead_kib: Kib = 50  # that a block has yet to use when it hands the turn to the next kernel's
    l2_kib: Kib = 40  # fetched into L2 beyond the ring, while x arrives


def splits_that_fit(product: Product, tokens: int, target: Target = HOPPER) -> list[Split]:
    """Empty if the kernel does not cover this shape."""
    group = (product.packing or _DENSE).group or UNIT
    if product.inputs % (UNIT * _aligned_units(product)) or product.outputs % 2:
        return []
    if _WARPS * UNIT % group:
        return []
    splits, most_passes = (
        (SPLITS, _MOST_PASSES) if target.clusters else (SPLITS[:1], _MOST_PASSES_UNSPLIT)
    )
    if product.epilogue is not Epilogue.ADD:
        most_passes = 1  # the norm needs all of x before the first tile is finished
    return [
        split
        for split in splits
        if (passes := _passes(product, tokens, split, target)) <= most_passes
        and (split == 1 or product.inputs >= split * _WARPS * UNIT)
        and (split * passes - 1) * _slice_units(product, split * passes) * UNIT < product.inputs
    ]


def default_schedule(product: Product, tokens: int, target: Target = HOPPER) -> Schedule | None:
    if not (splits := splits_that_fit(product, tokens, target)):
        return None
    # Two blocks halve what each must load of x; larger clusters do not spread evenly over the card.
    load_matters = product.inputs > 2048 and product.epilogue is not Epilogue.LOGITS
    return schedule_for(product, tokens, 2 if 2 in splits and load_matters else splits[0], target)


def schedule_for(product: Product, tokens: int, split: Split, target: Target = HOPPER) -> Schedule:
    """The schedule with that split whose stages are of like size, up to 20 KiB."""
    if product.packing:
        return Schedule(split, _USUAL_STAGE_UNITS, l2_kib=0)
    units = _warp_units(product, split * _passes(product, tokens, split, target))
    return Schedule(split, _evenly(units, _USUAL_STAGE_UNITS))


class Matvec:
    _lora_blocks: ClassVar[int] = 0
    _most_waiting_sums: ClassVar[int] = _MOST_WAITING_SUMS

    def __init__(
        self,
        product: Product,
        tokens: int,
        schedule: Schedule,
        sm_count: int,
        target: Target = HOPPER,
        lora_defines: Defines | None = None,
    ) -> None:
        self.product, self.tokens = product, tokens
        pairs, split = product.outputs // 2, schedule.split
        clusters = max(1, (sm_count - self._lora_blocks) // split)
        passes = _passes(product, tokens, split, target)
        # Sums wait for their adapters' share, even where they have nothing else to wait for.
        if kept := _kept_sums(product, split * passes, target) or min(self._lora_blocks, 1):
            clusters *= ceil_div(pairs * kept // split, self._most_waiting_sums * clusters)
        clusters = min(clusters, pairs)
        self._blocks, self._split = self._lora_blocks + clusters * split, split
        packing = product.packing or _DENSE
        bands, stage_units = _stage_shape(product, tokens, schedule, split * passes, target)
        defines: dict[str, int | float | str] = {
            **product.defines,
            "TOKENS": tokens,
            "PAIRS": pairs,
            "CLUSTERS": clusters,
            "SPLIT": split,
            "PASSES": passes,
            "KEPT": kept,
            "SLICE_UNITS": _slice_units(product, split * passes),
            "STAGE_UNITS": stage_units,
            "BANDS": bands,
            "BITS": packing.bits,
            "FP8": int(packing.fp8),
            "GROUP": packing.group or 0,
            "LEAD_BYTES": schedule.lead_kib << 10,
            "L2_BYTES": schedule.l2_kib << 10,
            "LORA_BLOCKS": self._lora_blocks,
        }
        name, shared_bytes = f"matvec_{product.name}", min(HALF_SM_BYTES, target.shared_bytes)
        if lora_defines:
            name, defines = f"{name}_lora", {**defines, **lora_defines}
        self._kernel = Kernel("matvec.cu", name, defines, _THREADS, shared_bytes, target)

    def __call__(self, x: Tensor, norm: Norm | None, linear: Linear, out: Tensor) -> Tensor:
        """`x` and `out` are contiguous."""
        return self._launch(x, norm, linear, out)

    def _launch(
        self, x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, *lora: Argument
    ) -> Tensor:
        weight, scales = linear.weight, None
        if isinstance(weight, Packed):
            scales, weight = weight.scales, weight.codes
        arguments = x, norm.weight if norm else None, weight, linear.bias, out, turns(x.device)
        self._kernel.launch(self._blocks, *arguments, len(x), scales, *lora, cluster=self._split)
        return out


class LoraMatvec(Matvec):
    """For Hopper. It is launched by `adapted`."""

    _lora_blocks = FEW_TOKENS
    _most_waiting_sums = 184  # so that the blocks that are left hold as many as all did

    def __init__(
        self, product: Product, tokens: int, schedule: Schedule, sm_count: int, slabs: int
    ) -> None:
        defines = {
            "PARTS": len(product.stacked) or 1,
            "PLANES": _planes(product),
            "SLABS": slabs,
            "TILE_TOKENS": TILE_TOKENS,
        }
        super().__init__(product, tokens, schedule, sm_count, HOPPER, defines)

    def adapted(
        self, x: Tensor, norm: Norm | None, of: Linear, stack: Stack, routes: Routes, out: Tensor
    ) -> Tensor:
        factors = stack.a, stack.b, stack.used, stack.bounds
        addends = _addends(x.device, _planes(self.product), self.product.outputs)
        return self._launch(x, norm, of, out, *factors, routes.words, addends)


def _planes(product: Product) -> int:
    """Where A is larger than B, two blocks take half of its columns each."""
    return 2 if product.inputs > max(product.outputs, _WARPS * UNIT) else 1


@cache
def _addends(device: torch.device, planes: int, outputs: int) -> Tensor:
    """Each launch leaves them zero."""
    return torch.zeros(
        FEW_TOKENS, planes, ceil_div(outputs, 4) * 4, dtype=torch.int32, device=device
    )


@cache
def turns(device: torch.device) -> Tensor:
    """See turns.cuh."""
    return torch.zeros(256, 16, dtype=torch.int64, device=device)


def _passes(product: Product, tokens: int, split: int, target: Target) -> int:
    """How many slices a block's columns must be cut into, for one of x to fit its registers."""
    # Short passes overlap the loads of x with those of the weights, but a norm allows only one.
    alone = not target.dependent_launch and product.epilogue is not Epilogue.ADD
    registers = _REGISTERS_FOR_X_ALONE if alone else _REGISTERS_FOR_X
    return ceil_div(_warp_units(product, split), 2 * registers // tokens)


def _kept_sums(product: Product, slices: int, target: Target) -> int:
    """How many sums of each result wait in shared memory until the last pass is over."""
    if target.clusters:
        return slices if slices > 1 else 0
    # Loads of the residual or the bias would queue behind the ring's, and so let it run empty.
    return int(product.epilogue is Epilogue.ADD or product.bias)


def _warp_units(product: Product, slices: int) -> int:
    return ceil_div(product.inputs, UNIT * _WARPS * slices)


def _slice_units(product: Product, slices: int) -> int:
    aligned = _aligned_units(product)
    return ceil_div(product.inputs, UNIT * slices * aligned) * aligned


def _aligned_units(product: Product) -> int:
    """The fewest units that fill a multiple of 16 bytes, as the copies need."""
    return 4 // math.gcd((product.packing or _DENSE).bits, 4)


def _stage_shape(
    product: Product, tokens: int, schedule: Schedule, slices: int, target: Target
) -> tuple[int, int]:
    """Bands, and each warp's units. Packed rows are short, so a stage may hold more of them."""
    most = _USUAL_STAGE_UNITS
    if not product.packing:
        return 1, schedule.stage_units if target.bulk_copies else min(schedule.stage_units, most)
    if not target.bulk_copies:
        most -= 1  # two stages of its ring are not in flight, and the scales need room too
    room = min(schedule.stage_units, most) * 16 // product.packing.bits
    units = _warp_units(product, slices)
    bands = 4 if 4 * units <= room and 4 * tokens <= _MOST_TILE_RESULTS else 2
    bands = bands if _kept_sums(product, slices, target) <= 8 else 1  # or the ring has no room
    return bands, _evenly(units, room // bands)


def _evenly(total: int, most: int) -> int:
    """The size of the fewest like parts."""
    return ceil_div(total, ceil_div(total, most))
