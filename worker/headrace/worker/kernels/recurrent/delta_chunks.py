"""The chunked delta rule on Hopper: delta_solve.cu and delta_scan.cu, for a model's heads."""

from functools import cache

from torch import Tensor

from headrace.worker.base.batch import Ints
from headrace.worker.base.device import Device
from headrace.worker.kernels.recurrent import work
from headrace.worker.kernels.recurrent.chunked import LEAST_LOG_DECAY, Chunked
from headrace.worker.kernels.recurrent.delta_step import slot_defines
from headrace.worker.kernels.recurrent.operands import Operands
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.specs import DeltaNetSpec

_WARP_BYTES = 73 << 8  # of delta_solve.cu's shared memory
_LARGEST_GROUP = 4  # of value heads with one key head


class DeltaChunks(Chunked):
    @staticmethod
    def covers(spec: DeltaNetSpec) -> bool:
        sizes = spec.key_dim, spec.value_dim, spec.conv_width
        # The gates end a token's line, which must be whole pieces of 16 bytes.
        heads_fit = spec.value_heads % 4 == 0 and _group(spec) <= _LARGEST_GROUP
        return sizes == (128, 128, 4) and heads_fit

    def __init__(self, spec: DeltaNetSpec, device: Device, most_tokens: int, sm_count: int) -> None:
        super().__init__(spec, device, most_tokens)
        (self._solve, self._scans_by_split), self._sm_count = _compile(spec), sm_count
        self._split = 1
        for each in self._scans_by_split.values():  # Warm-up may not launch both.
            each.load()

    def prepare(
        self, runs: Ints, snapshots: tuple[tuple[int, int], ...], graphed_tokens: int | None
    ) -> None:
        super().prepare(runs, snapshots, graphed_tokens)
        # A graph's tokens are too few to gain from two blocks for each head.
        has_room = 2 * self._spec.value_heads * len(runs) <= self._sm_count
        self._split = 2 if has_room and not graphed_tokens else 1

    def __call__(self, operands: Operands, out: Tensor) -> None:
        qkv, gates, heads, _, states = operands
        between, chunks = self._intermediates(qkv), self._chunks.records
        self._solve.launch(
            self._most_chunks * self._spec.key_heads,
            *(chunks, qkv, gates, heads.conv, heads.log_rates, heads.step_bias, states, *between),
        )
        self._scans_by_split[self._split].launch(
            self._sm_count - self._sm_count % self._split,
            *(self._runs, self._legs.records, chunks, qkv, qkv.shape[1], *between),
            *(heads.norm.weight, states, out),
            cluster=self._split,
        )


def _group(spec: DeltaNetSpec) -> int:
    return spec.value_heads // spec.key_heads


@cache
def _compile(spec: DeltaNetSpec) -> tuple[Kernel, dict[int, Kernel]]:
    warps = 2 + _group(spec)
    shared_bytes = warps * _WARP_BYTES
    defines = {
        **warpgroup.product_defines(64, halves=True),
        **slot_defines(spec),
        "EPS": spec.norm_eps,
        "CONTINUED": work.CONTINUED,
        "LEAST_LOG_DECAY": f"{LEAST_LOG_DECAY}f",
        "BLOCKS_PER_SM": min(3, warpgroup.SHARED_BYTES // shared_bytes),
    }

    def scan(split: int) -> Kernel:
        own, threads = defines | {"SPLIT": split}, 256 + 256 // split
        return Kernel("delta_scan.cu", "delta_scan", own, threads, warpgroup.SHARED_BYTES)

    solve = Kernel("delta_solve.cu", "delta_solve", defines, 32 * warps, shared_bytes)
    return solve, {split: scan(split) for split in (1, 2)}
