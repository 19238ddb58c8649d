"""What the attention kernels know of a model's heads. heads.cuh is the other half."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from headrace.worker.base.batch import PLACE_FIELDS, POSITION, SLOT, Limits
from headrace.worker.base.device import Device
from headrace.worker.kernels.runtime.nvrtc import Defines
from headrace.worker.kernels.runtime.target import HOPPER, Target
from headrace.worker.model.rope import rope_table
from headrace.worker.model.specs import AttentionSpec


@dataclass(frozen=True)
class Heads:
    """One kind of attention layer, as it is served on a card."""

    spec: AttentionSpec
    limits: Limits
    device: Device
    sm_count: int
    target: Target = HOPPER

    @property
    def have_kernels(self) -> bool:
        fits = self.spec.head_dim in (64, 96, 128, 256, 512) and self.rotary_dim % 4 == 0
        return fits and self.group <= 8

    @property
    def group(self) -> int:
        """The query heads of one KV head (GQA)."""
        return self.spec.heads // self.spec.kv_heads

    @property
    def vectors(self) -> int:
        """In a token's line of the QKV product: Q, K, V and any gates."""
        return self.spec.heads * (1 + self.spec.gated) + 2 * self.spec.kv_heads

    @property
    def rotary_dim(self) -> int:
        return self.spec.rotary_dim or self.spec.head_dim

    @cached_property
    def rope(self) -> Tensor:
        positions = self.limits.max_model_len
        return rope_table(self.spec.rope, self.rotary_dim, positions, self.device.torch)

    @property
    def defines(self) -> Defines:
        return {
            "KV_HEADS": self.spec.kv_heads,
            "GROUP": self.group,
            "QKV_VECTORS": self.vectors,
            "DIM": self.spec.head_dim,
            "ROTARY_DIM": self.rotary_dim,
            "SCALE": math.log2(math.e) * self.spec.scale,
            "CAP": self.spec.cap / self.spec.scale,
            "SINKS": int(self.spec.sinks),
            "WINDOW": self.spec.window or 0,
            "QK_NORM": int(self.spec.qk_norm_eps is not None),
            "V_NORM": int(self.spec.v_norm),
            "NORM_EPS": self.spec.qk_norm_eps or 0,
            "FP8": int(self.spec.fp8_kv),
            "BLOCK_SIZE": self.limits.block_size,
            "PLACE_FIELDS": PLACE_FIELDS,
            "POSITION": POSITION,
            "SLOT": SLOT,
        }
