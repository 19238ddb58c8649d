"""Whether a GPU takes the Hopper, portable or general path. Asking imports no GPU library."""

from typing import NamedTuple

import torch

from headrace.worker.kernels.runtime.target import HOPPER, Target, portable

_HOPPER = (9, 0)


class KernelPath(NamedTuple):
    capability: tuple[int, int]
    dtype: torch.dtype
    kernels: str  # the flag

    @property
    def is_hopper(self) -> bool:
        return self.target == HOPPER and not self.why_general

    @property
    def target(self) -> Target:
        has_hopper = self.capability == _HOPPER and self.kernels != "portable"
        return HOPPER if has_hopper else portable(self.capability)

    @property
    def why_general(self) -> str | None:
        return "--kernels general" if self.kernels == "general" else self.why_unsuited

    @property
    def why_unsuited(self) -> str | None:
        """What keeps our own kernels from this card or this dtype."""
        # The portable kernels leave a later card's own instructions unused, which cuBLAS has.
        if self.capability > _HOPPER and self.kernels != "portable":
            return "a card after Hopper gets our own kernels only with --kernels portable"
        return None if self.dtype == torch.bfloat16 else "our own kernels need bfloat16"
