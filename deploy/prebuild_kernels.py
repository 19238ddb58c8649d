"""Compiles FlashInfer's attention into its package, so that no replica spends minutes on it.

    FLASHINFER_CUDA_ARCH_LIST=9.0a python prebuild_kernels.py --head-sizes 128 --dtypes bfloat16

Needs nvcc, but no GPU. Any other module is compiled while a server that needs it starts. FlashInfer
loads a prebuilt module whatever the card, so list every architecture that this install will meet.
"""

import argparse
import os
from itertools import product

import torch
from flashinfer import aot, jit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head-sizes", type=int, nargs="+", required=True)
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], required=True)
    parser.add_argument("--windows", action="store_true", help="also for sliding windows")
    parser.add_argument("--fp8-kv", action="store_true", help="also for --kv-cache-dtype fp8")
    options = parser.parse_args()
    hopper = "9.0a" in os.environ["FLASHINFER_CUDA_ARCH_LIST"].split()

    modules = []
    dtypes = [getattr(torch, name) for name in options.dtypes]
    for dtype, size, window in product(dtypes, options.head_sizes, {False, options.windows}):
        variant = {"use_sliding_window": window, "use_logits_soft_cap": False}
        for kv_dtype in [dtype, torch.float8_e4m3fn] if options.fp8_kv else [dtype]:
            modules += aot.gen_fa2(dtype, kv_dtype, size, size, prefill_only=True, **variant)
        if hopper:
            modules += aot.gen_fa3(dtype, dtype, dtype, size, size, **variant)
    jit.build_jit_specs(modules, verbose=True, skip_prebuilt=False)
    aot.copy_built_kernels(modules, jit.env.FLASHINFER_AOT_DIR)


if __name__ == "__main__":
    main()
