"""What the attention kernels know of a model's heads. heads.cuh is the other half."""

import math

from headrace.worker.base.batch import PLACE_FIELDS, POSITION, SLOT
from headrace.worker.base.limits import Limits
from headrace.worker.kernels.runtime.nvrtc import Defines
from headrace.worker.model.specs import AttentionSpec


def covers(spec: AttentionSpec) -> bool:
    return spec.head_dim in (64, 96, 128) and spec.heads // spec.kv_heads <= 8


def head_defines(spec: AttentionSpec, limits: Limits) -> Defines:
    return {
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.heads // spec.kv_heads,
        "DIM": spec.head_dim,
        "SCALE": math.log2(math.e) * spec.scale,
        "WINDOW": spec.window or 0,
        "QK_NORM": int(spec.qk_norm_eps is not None),
        "NORM_EPS": spec.qk_norm_eps or 0,
        "FP8": int(spec.fp8_kv),
        "BLOCK_SIZE": limits.block_size,
        "PLACE_FIELDS": PLACE_FIELDS,
        "POSITION": POSITION,
        "SLOT": SLOT,
    }
