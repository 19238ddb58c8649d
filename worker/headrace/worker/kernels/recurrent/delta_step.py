"""Specializes delta_step.cu and delta_keep.cu to a model's heads."""

from functools import cache

from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.wire.drafts import MAX_DRAFTS
from headrace.worker.base.batch import PLACE_FIELDS, POSITION
from headrace.worker.kernels.recurrent.operands import Operands
from headrace.worker.kernels.recurrent.work import RUN_FIELDS
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.specs import DeltaNetSpec

_THREADS = 256
_SHARED_BYTES = 88 << 10
_MOST_ITEMS = 255  # of a block
_LOG_TOKENS = 8
assert _LOG_TOKENS > MAX_DRAFTS, "a token and its drafts wait in the log"
# Up to this many tokens, an SM takes one block, which leaves room for the next GEMV's.
_FEW_TOKENS = 16


class DeltaStep:
    log_tokens = _LOG_TOKENS

    @staticmethod
    def covers(spec: DeltaNetSpec) -> bool:
        sizes = spec.key_dim, spec.value_dim, spec.conv_width
        return sizes == (128, 128, 4) and spec.value_heads % 2 == 0

    def __init__(self, spec: DeltaNetSpec, sm_count: int) -> None:
        (self._step, self._keep), self.sm_count = _compile(spec), sm_count
        self._heads, self._keeping_blocks = spec.value_heads, _keeping_blocks(spec)
        self._slot_bytes = slot_defines(spec)["SLOT_BYTES"]

    def __call__(
        self, runs: Tensor, tickets: Tensor, operands: Operands, out: Tensor, saved: Tensor | None
    ) -> None:
        """The kernel's header explains `saved`. Tickets are zeros for each run, and stay so."""
        qkv, gates, heads, places, states = operands
        assert states.shape[1] == self._slot_bytes, "the slots need room for logs"
        # An SM left without a block would get two of the next kernel, and of every one after it.
        blocks = self.sm_count * (1 if len(qkv) <= _FEW_TOKENS else 2)
        most_items = min(len(qkv), len(tickets)) * self._heads
        self._step.launch(
            max(blocks, ceil_div(most_items, _MOST_ITEMS)),
            *(runs, qkv, gates, heads.conv, heads.log_rates, heads.step_bias, heads.norm.weight),
            *(places, states, tickets, out, saved),
        )

    def keep(self, runs: Tensor, tickets: Tensor, saved: Operands, accepted: Tensor) -> None:
        blocks = len(accepted) * self._keeping_blocks
        self._keep.launch(blocks, runs, saved.places, saved.qkv, accepted, saved.states)


def slot_defines(spec: DeltaNetSpec) -> dict[str, int]:
    """For delta_slot.cuh."""
    return {
        "KEY_HEADS": spec.key_heads,
        "VALUE_HEADS": spec.value_heads,
        "RUN_FIELDS": RUN_FIELDS,
        "LOG_TOKENS": _LOG_TOKENS,
        "SLOT_BYTES": spec.state_bytes(2, _LOG_TOKENS),
    }


def _keeping_blocks(spec: DeltaNetSpec) -> int:
    return ceil_div(spec.channels, 4 * _THREADS)


@cache
def _compile(spec: DeltaNetSpec) -> tuple[Kernel, Kernel]:
    defines = slot_defines(spec) | {"PLACE_FIELDS": PLACE_FIELDS, "POSITION": POSITION}
    of_step = defines | {"EPS": spec.norm_eps, "MOST_ITEMS": _MOST_ITEMS}
    of_keep = defines | {"THREADS": _THREADS, "BLOCKS_PER_RUN": _keeping_blocks(spec)}
    return (
        Kernel("delta_step.cu", "delta_step", of_step, _THREADS, _SHARED_BYTES),
        Kernel("delta_keep.cu", "delta_keep", of_keep, _THREADS, 0),
    )
