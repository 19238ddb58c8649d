"""Specializes delta_step.cu to a model's heads."""

from functools import cache

from torch import Tensor

from headrace.worker.base.batch import PLACE_FIELDS, POSITION
from headrace.worker.kernels.recurrent.operands import Operands
from headrace.worker.kernels.recurrent.work import RUN_FIELDS
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.specs import DeltaNetSpec

_THREADS = 256
_SHARED_BYTES = 67 << 10
# Up to this many tokens, an SM takes one block, which leaves room for the next GEMV's.
_FEW_TOKENS = 16


class DeltaStep:
    @staticmethod
    def covers(spec: DeltaNetSpec) -> bool:
        sizes = spec.key_dim, spec.value_dim, spec.conv_width
        return sizes == (128, 128, 4) and spec.value_heads % 2 == 0

    def __init__(self, spec: DeltaNetSpec, sm_count: int) -> None:
        self._kernel, self.sm_count = _compile(spec), sm_count

    def __call__(
        self,
        runs: Tensor,
        tickets: Tensor,
        operands: Operands,
        out: Tensor | None,
        saved: Tensor | None = None,
        accepted: Tensor | None = None,
    ) -> None:
        """The kernel's header explains `saved` and `accepted`. Tickets are zeros, and stay so."""
        qkv, gates, heads, places, states = operands
        # An SM left without a block would get two of the next kernel, and of every one after it.
        self._kernel.launch(
            self.sm_count * (1 if len(qkv) <= _FEW_TOKENS else 2),
            *(runs, qkv, gates, heads.conv, heads.log_rates, heads.step_bias, heads.norm.weight),
            *(places, states, tickets, out, saved, accepted),
        )


@cache
def _compile(spec: DeltaNetSpec) -> Kernel:
    defines = {"KEY_HEADS": spec.key_heads, "VALUE_HEADS": spec.value_heads, "EPS": spec.norm_eps}
    defines |= {"RUN_FIELDS": RUN_FIELDS, "PLACE_FIELDS": PLACE_FIELDS, "POSITION": POSITION}
    return Kernel("delta_step.cu", "delta_step", defines, _THREADS, _SHARED_BYTES)
