"""Specializes grouped_matmul.cu to one product of the experts, with tiles for each batch size."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.packed import MXFP4
from headrace.worker.kernels.experts import tiled
from headrace.worker.kernels.experts.routing import Routing
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.kernels.runtime.target import HOPPER, Target
from headrace.worker.model.specs import Epilogue, ExpertsSpec, Product
from headrace.worker.model.weights import Linear


class Tiling(NamedTuple):
    warpgroups: int
    bands: int  # of each warpgroup
    columns: int  # tokens in a slice
    slices: int
    blocks: int = 1  # on each multiprocessor
    room: int = 1  # a multiprocessor holds so many such launches, which PDL lets overlap
    stage_steps: int = 1  # of 64 inputs
    spare_kib: int = 0  # of a multiprocessor's shared memory; a block of combine.cu needs 1


def fitted_tilings(
    product: Product, spec: ExpertsSpec, sm_count: int, lone_shared: bool
) -> dict[int, Tiling]:
    """By the most tokens in the batch, as timed on an H100.

    `lone_shared` says whether a lone token takes the shared expert along.
    """
    steps = 16 // (product.packing.bits if product.packing else 16)
    share = spec.count // spec.chosen  # so many tokens give each expert one
    # A lone token's tiles fit in one wave. The second product starts early, so it can bear more.
    experts = spec.chosen + (lone_shared and product.epilogue is Epilogue.GLU)
    warpgroups = min(3, ceil_div(experts * product.outputs // tiled.BAND, sm_count))
    few = Tiling(2, 1, 16, 1, blocks=2, stage_steps=steps)
    some = Tiling(2, 1, 32, 1, blocks=2, stage_steps=max(1, steps // 2))
    if product.packing == MXFP4:
        few = Tiling(1, 1, 16, 1, blocks=3, stage_steps=steps)
        some = Tiling(2, 1, 24, 1, blocks=2, stage_steps=steps)
    elif share >= 32 and steps <= 2:
        few = Tiling(2, 1, 16, 1, stage_steps=2 * steps)
    # A GEMV follows up to 16 tokens, and its blocks take half a multiprocessor each.
    leaves_room = product.epilogue is not Epilogue.GLU
    return {
        1: Tiling(warpgroups, 1, 8, 1, room=2, stage_steps=steps),
        8: Tiling(1, 1, 8, 1, blocks=3, stage_steps=2 * steps),
        **({16: few._replace(spare_kib=1)} if leaves_room else {}),
        max(4 * share, 16): few,
        max(16 * share, 32): some,
        max(40 * share, 64): Tiling(2, 2, 64, 1, stage_steps=min(2, steps)),
        max(72 * share, 96): Tiling(2, 2, 96, 1),
        max(168 * share, 192): Tiling(2, 1, 64, 3),  # one tile still holds an expert's members
        1 << 30: Tiling(2, 2, 64 if product.packing else 72, 2),  # widening takes registers
    }


class GroupedMatmul:
    def __init__(
        self,
        product: Product,
        spec: ExpertsSpec,
        tilings: dict[int, Tiling],
        sm_count: int,
        target: Target = HOPPER,
    ) -> None:
        self.product, self._tilings, self._sm_count = product, tilings, sm_count
        with ThreadPoolExecutor() as pool:
            compiled = pool.map(partial(_compile, product, spec, target), tilings.values())
        self._kernels = dict(zip(tilings, compiled, strict=True))

    def __call__(
        self, x: Tensor, linear: Linear, routing: Routing, just_routed: bool, shared: Tensor | None
    ) -> Tensor:
        """Takes tiled weights. Rows beyond the members' are left unwritten.

        Unless `just_routed`, a kernel that waits before it lets the next start has come between.
        `shared` is one more expert's matrix, which adds a last row for each token.
        """
        tokens, halves = len(routing.picks), 2 if self.product.epilogue is Epilogue.GLU else 1
        most = self._size_for(tokens)
        rows = routing.picks.numel() + (0 if shared is None else tokens)
        out = x.new_empty(rows, self.product.outputs // halves)
        self._loaded[most].launch(
            self._tilings[most].blocks * self._sm_count,
            *(x, linear.dense, shared, linear.bias, routing.counts, routing.members),
            *(routing.starts, _claimed(x.device, self.product.name), out, tokens, int(just_routed)),
        )
        return out

    def spare_places(self, tokens: int) -> int:
        """How many small blocks of the next kernel find room beside this one's."""
        return self._sm_count if self._tilings[self._size_for(tokens)].spare_kib else 0

    def _size_for(self, tokens: int) -> int:
        return next(most for most in self._tilings if tokens <= most)

    @cached_property
    def _loaded(self) -> dict[int, Kernel]:
        for kernel in self._kernels.values():  # warming up may not meet them all
            kernel.load()
        return self._kernels


@cache
def _claimed(device: torch.device, name: str) -> Tensor:
    """A count of tiles, which is 0 between launches. The two products overlap, so each has one."""
    return torch.zeros(1, dtype=torch.int32, device=device)


def _compile(product: Product, spec: ExpertsSpec, target: Target, tiling: Tiling) -> Kernel:
    packing, group = product.packing, tiled.scale_columns(product)
    resident = tiling.blocks * tiling.room
    threads = (tiling.warpgroups + 1) * warpgroup.THREADS
    defines = {
        **product.defines,
        **warpgroup.product_defines(tiling.columns),
        "OUTPUTS": product.outputs,
        "EXPERTS": product.experts,
        "CHOSEN": spec.chosen,
        "SHARED_EXPERT": int(spec.shared == spec.each),
        "BITS": packing.bits if packing else 16,
        "FLOATING": int(bool(packing and packing.floating)),
        "GROUP": group,
        "WARPGROUPS": tiling.warpgroups,
        "BANDS": tiling.bands,
        "SLICES": tiling.slices,
        "STAGE_SPANS": max(1, tiling.stage_steps * tiled.STEP // max(group, tiled.STEP)),
        "THREADS": threads,
        "RESIDENT": resident,
        "SHARES_SM": int(tiling.room > 1),
    }
    shared_bytes = ((228 - tiling.spare_kib) // resident - 1) << 10  # each block costs 1 KiB more
    name = f"grouped_{product.name}"
    return Kernel("grouped_matmul.cu", name, defines, threads, shared_bytes, target)
