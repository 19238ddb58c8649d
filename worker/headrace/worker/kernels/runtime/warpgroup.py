"""What kernels that include warpgroup.cuh need from the host."""

from headrace.worker.kernels.runtime.nvrtc import Defines

THREADS = 128
ROWS = 64  # of a warpgroup's product
SHARED_BYTES = 227 << 10  # all that a block can have


def product_defines(columns: int, halves: bool = False) -> Defines:
    """The instruction names each register of the sums, which C++ cannot write for any number."""
    *sums, a0, a1, a2, a3, b, keep, flip = (f"%{index}" for index in range(columns // 2 + 7))
    kind = "f16" if halves else "bf16"
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
    operands = f"{{{','.join(sums)}}}, {{{a0},{a1},{a2},{a3}}}, {b}, {keep}, 1, 1, {flip}"
    return {
        "COLUMNS": columns,
        "PRODUCT_OF_HALVES": int(halves),
        "PRODUCT": f'"{name} {operands};"',
        "PRODUCT_OF_BOXES": f'"{name} {{{",".join(sums)}}}, {a0}, {a1}, {a2}, 1, 1, 0, 0;"',
        "PRODUCT_SUMS": ",".join(f'"+f"(sums[{index}])' for index in range(len(sums))),
    }


def wide_product_defines(boxes: int) -> Defines:
    """For add_wide_product."""
    sums = (f'"+f"(sums[{box}][{index}])' for box in range(boxes) for index in range(32))
    return {
        "WIDE_BOXES": boxes,
        "WIDE_PRODUCT": product_defines(64 * boxes)["PRODUCT"],
        "WIDE_PRODUCT_SUMS": ",".join(sums),
    }
