"""What the attention kernels know of a model's heads. heads.cuh is the other half."""

import math

from headrace.worker.base.batch import PLACE_FIELDS, POSITION, SLOT
from headrace.worker.kernels.runtime.nvrtc import Defines
from headrace.worker.loading.config import ModelConfig
from headrace.worker.model.seam import Limits


def covers(config: ModelConfig) -> bool:
    return config.head_dim in (64, 96, 128) and config.heads // config.kv_heads <= 8


def head_defines(config: ModelConfig, limits: Limits) -> Defines:
    return {
        "KV_HEADS": config.kv_heads,
        "GROUP": config.heads // config.kv_heads,
        "DIM": config.head_dim,
        "SCALE": math.log2(math.e) / math.sqrt(config.head_dim),
        "WINDOW": config.window or 0,
        "QK_NORM": int(config.qk_norm),
        "NORM_EPS": config.norm_eps,
        "FP8": int(config.fp8_kv),
        "BLOCK_SIZE": limits.block_size,
        "PLACE_FIELDS": PLACE_FIELDS,
        "POSITION": POSITION,
        "SLOT": SLOT,
    }
