"""The gate-up product with SwiGLU inside, for large batches on Hopper.

It is as fast as cuBLAS's product alone, whose result would take another pass over memory. A tile
holds gate rows and their up rows. Each multiprocessor has one program, which goes from tile to
tile while the copy engine runs ahead.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_LEAST_TOKENS = 384
_TOKENS, _COLUMNS = 128, 64
_BAND = 8  # tiles of tokens that pass over the weights together, so that both stay in L2
_FEW_TOKENS = 768  # up to here, narrower tiles spread more evenly over the card


def gated_matmul(x: Tensor, gate_up: Tensor, sm_count: int) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(gate_up) // 2
    out = x.new_empty(tokens, outputs)
    pairs, stages = (64, 5) if tokens <= _FEW_TOKENS else (128, 4)
    swiglu_matmul[(sm_count,)](
        TensorDescriptor.from_tensor(x, [_TOKENS, _COLUMNS]),
        TensorDescriptor.from_tensor(gate_up.view(2, outputs, inputs), [2, pairs, _COLUMNS]),
        TensorDescriptor.from_tensor(out, [_TOKENS, pairs]),
        *(triton.cdiv(tokens, _TOKENS), triton.cdiv(outputs, pairs), inputs),
        *(_TOKENS, pairs, _COLUMNS, _BAND),
        num_warps=8,
        num_stages=stages,
    )
    return out


def covers(tokens: int, gate_up: Tensor) -> bool:
    """The copy engine needs rows of whole 16 bytes."""
    return tokens >= _LEAST_TOKENS and len(gate_up) % 16 == gate_up.shape[1] % 8 == 0


@triton.jit(do_not_specialize=["token_tiles"])
def swiglu_matmul(
    x: tl.tensor,
    gate_up: tl.tensor,
    out: tl.tensor,
    token_tiles: tl.tensor,
    ROW_TILES: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    programs = tl.num_programs(0)
    # A counter of its own for the stores, or the next tile's loads could not start before them.
    stored = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), token_tiles * ROW_TILES, programs, flatten=True):
        token, pair = _corner(tile, token_tiles, ROW_TILES, BAND)
        sums = tl.zeros([TOKENS, 2 * PAIRS], tl.float32)
        for step in range((INPUTS + COLUMNS - 1) // COLUMNS):
            inputs = x.load([token * TOKENS, step * COLUMNS])
            weights = gate_up.load([0, pair * PAIRS, step * COLUMNS])
            sums = tl.dot(inputs, weights.reshape(2 * PAIRS, COLUMNS).T, sums)
        stored += programs
        token, pair = _corner(stored, token_tiles, ROW_TILES, BAND)
        gate, up = sums.reshape(TOKENS, 2, PAIRS).permute(0, 2, 1).split()
        activated = tl.fdiv(gate, 1 + tl.exp(-gate)) * up
        out.store([token * TOKENS, pair * PAIRS], activated.to(tl.bfloat16))


@triton.jit
def _corner(
    tile: tl.tensor, token_tiles: tl.tensor, ROW_TILES: tl.constexpr, BAND: tl.constexpr
) -> tl.tensor:
    first, index = tile // (BAND * ROW_TILES) * BAND, tile % (BAND * ROW_TILES)
    height = tl.minimum(token_tiles - first, BAND)
    return first + index % height, index // height
