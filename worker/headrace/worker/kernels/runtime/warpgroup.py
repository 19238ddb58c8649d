"""What kernels that include warpgroup.cuh need from the host."""

from headrace.worker.kernels.runtime.nvrtc import Defines

THREADS = 128
ROWS = 64  # of a warpgroup's product
SHARED_BYTES = 227 << 10  # all that a block can have


def product_defines(columns: int) -> Defines:
    """The instruction names each register of the sums, which C++ cannot write for any number."""
    *sums, a0, a1, a2, a3, b, keep, flip = (f"%{index}" for index in range(columns // 2 + 7))
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16"
    operands = f"{{{','.join(sums)}}}, {{{a0},{a1},{a2},{a3}}}, {b}, {keep}, 1, 1, {flip}"
    return {
        "COLUMNS": columns,
        "PRODUCT": f'"{name} {operands};"',
        "PRODUCT_OF_BOXES": f'"{name} {{{",".join(sums)}}}, {a0}, {a1}, {a2}, 1, 1, 0, 0;"',
        "PRODUCT_SUMS": ",".join(f'"+f"(sums[{index}])' for index in range(len(sums))),
    }
