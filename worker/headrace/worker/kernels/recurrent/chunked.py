"""Gated DeltaNet over prompts: the chunked delta rule (the WY form), on the tensor cores.

Take a chunk with keys K, queries Q, values V and strengths b, after a state S. Let D[i, j] be the
decay from token j to token i, `since` the decay from S to each token, and `until` that from each
token to the chunk's end. Then

    solved  = (I + b (D * K K^T below the diagonal))^-1 b
    updates = solved (V - since K S^T)
    results = since Q S^T + (D * Q K^T) updates
    S       = since[-1] S + (until updates)^T K

Four kernels convolve, solve, scan and norm, and only the scan takes a run's chunks in turn. It
works on the transposes, so that each product's result is the next one's left operand, and stays in
registers. A snapshot cuts a run into legs, each of which begins a chunk.

Sums and the state are float32. Operands are float16 for either type of model: where keys repeat,
updates cancel one another, and bfloat16 would leave too few bits of their sum.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.wire.plan import SNAPSHOT_SPACING
from headrace.worker.base.batch import Ints
from headrace.worker.base.device import Device
from headrace.worker.kernels.recurrent import work
from headrace.worker.kernels.recurrent.operands import (
    Operands,
    gated_norm,
    log_decay,
    padded,
    read_run,
    silu,
    unit_length,
)
from headrace.worker.model.specs import DeltaNetSpec

LEAST_TOKENS = 17  # of a run; a shorter one is faster a token at a time
assert SNAPSHOT_SPACING >= 2 * LEAST_TOKENS, "there is room for a chunk in every LEAST_TOKENS"
_LEVELS = tl.constexpr(6)
_CHUNK = tl.constexpr(1 << _LEVELS.value)
_CONTINUED = tl.constexpr(work.CONTINUED)
# A faster decay leaves no more behind, but its sum would round away the slow ones after it.
LEAST_LOG_DECAY = -24.0
_LEAST_LOG_DECAY = tl.constexpr(LEAST_LOG_DECAY)
# A program of the scan fills an SM even if it has no run, so a graph has few, which take turns.
_GRAPHED_SCANS = 8
_SCAN_FEATURES = 64
_ROW_WARPS = 8


class Chunked:
    @staticmethod
    def covers(spec: DeltaNetSpec) -> bool:
        return max(spec.key_dim, spec.value_dim) <= 128 and spec.conv_width <= LEAST_TOKENS

    def __init__(
        self, spec: DeltaNetSpec, device: Device, most_tokens: int, stages: int = 2
    ) -> None:
        """`stages` is the depth of the scan's pipeline. Each takes 56 KiB of shared memory."""
        self._spec, self._stages = spec, stages
        self._device, most = device, most_tokens // LEAST_TOKENS
        self._legs, self._chunks = work.RunList(device, most), work.RunList(device, most)
        # The number of runs. Then for each: its first chunk, and the range of its legs.
        self._runs = self._chunks.records.new_zeros(1 + 3 * most)
        self._scans = self._most_chunks = 0

    def prepare(
        self, runs: Ints, snapshots: tuple[tuple[int, int], ...], graphed_tokens: int | None
    ) -> None:
        legs, first_legs = work.legs_of(runs, snapshots)
        chunks, first_chunks = work.chunks_of(legs, _CHUNK.value)
        first_chunks = first_chunks[first_legs]
        chunks[first_chunks, work.STATE] = runs[:, work.STATE]
        self._legs.upload(legs)
        self._chunks.upload(chunks)
        listed = np.stack([first_chunks, first_legs, np.append(first_legs, len(legs))[1:]], axis=1)
        longest_first = listed[np.argsort(-runs[:, work.COUNT], kind="stable")]
        self._device.upload(self._runs, np.append(len(runs), longest_first).astype(np.int32))
        if graphed_tokens:  # a graph keeps its grids, so they follow from its size alone
            self._most_chunks = graphed_tokens // LEAST_TOKENS
            self._scans = min(self._most_chunks, _GRAPHED_SCANS)
        else:  # never none, so that warm-up compiles the kernels whatever its runs are
            self._most_chunks, self._scans = max(1, len(chunks)), max(1, len(runs))

    def __call__(self, operands: Operands, out: Tensor) -> None:
        spec, qkv, heads = self._spec, operands.qkv, operands.heads
        count, chunks = spec.value_heads, self._chunks.records
        gates, matrices = operands.gate_columns(spec), operands.matrices()
        key_block, block = padded(spec.key_dim), padded(spec.value_dim)
        sizes = spec.channels, spec.key_heads, count, spec.key_dim
        convolved, squares, decays = self._intermediates(qkv)  # The results take V's place.

        legs, histories = self._legs.records, operands.histories(spec)
        convolve_kernel[(self._most_chunks * (2 * spec.key_heads + count),)](
            *(chunks, qkv, heads.conv, histories, convolved),
            *(qkv.stride(0), matrices.stride(0), *sizes, spec.value_dim),
            *(max(key_block, block), spec.conv_width),
            num_warps=_ROW_WARPS,
        )
        solve_kernel[(self._most_chunks * count,)](
            *(chunks, convolved, gates, heads.log_rates, heads.step_bias, squares, decays),
            *(gates.stride(0), *sizes, key_block),
        )
        features = min(block, _SCAN_FEATURES)
        scan_kernel[block // features, count, self._scans](
            *(self._runs, legs, chunks, convolved, squares, decays, matrices),
            *(matrices.stride(0), *sizes, spec.value_dim, key_block, features, self._stages),
            num_warps=max(4, features // 16),
        )
        norm_kernel[(self._most_chunks * count,)](
            *(legs, chunks, convolved, qkv, heads.norm.weight, histories, out),
            *(qkv.stride(0), matrices.stride(0), *sizes, spec.value_dim, block),
            *(spec.conv_width, spec.norm_eps),
            num_warps=_ROW_WARPS,
        )

    def _intermediates(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V; `solved` and D * Q K^T; `since` and `until`."""
        spec, pairs = self._spec, (self._spec.value_heads, 2, _CHUNK.value)
        return (
            qkv.new_empty(len(qkv), spec.channels, dtype=torch.float16),
            qkv.new_empty(len(qkv), *pairs, dtype=torch.float16),
            qkv.new_empty(self._most_chunks, *pairs, dtype=torch.float32),
        )


@triton.jit
def convolve_kernel(
    chunks: tl.tensor,
    qkv: tl.tensor,
    conv: tl.tensor,
    histories: tl.tensor,
    convolved: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    SLOT_WORDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One head of Q, K or V. Only a run's first chunk reads the history."""
    ALL_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    chunk, head = tl.program_id(0) // ALL_HEADS, tl.program_id(0) % ALL_HEADS
    if chunk >= tl.load(chunks):
        return
    first, left, slot, start = read_run(chunks, chunk)
    is_value, features = head >= 2 * KEY_HEADS, tl.arange(0, BLOCK)[None, :]
    columns = features + tl.where(is_value, CHANNELS - (ALL_HEADS - head) * DIM, head * KEY_DIM)
    inside, rows = features < tl.where(is_value, DIM, KEY_DIM), tl.arange(0, _CHUNK)[:, None]
    inputs, history = qkv + first * QKV_STRIDE, histories + slot * (2 * SLOT_WORDS)
    wanted, continued = inside & (rows < left), slot == _CONTINUED

    sums = tl.zeros((_CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        ats = rows + 1 - WIDTH + tap
        earlier = history + (start + ats) % WIDTH * CHANNELS
        sources = tl.where(continued | (ats >= 0), inputs + ats * QKV_STRIDE, earlier)
        x = tl.load(sources + columns, wanted & (continued | (start + ats >= 0)), other=0)
        weights = tl.load(conv + tap * CHANNELS + columns, inside, other=0)
        sums += x.to(tl.float32) * weights.to(tl.float32)
    sums = silu(sums)
    if not is_value:
        sums = unit_length(sums)
    tl.store(convolved + first * CHANNELS + (rows * CHANNELS + columns), sums, wanted)


@triton.jit
def solve_kernel(
    chunks: tl.tensor,
    convolved: tl.tensor,
    gates: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """All of a chunk's work for one value head that needs no state."""
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if chunk >= tl.load(chunks):
        return
    first, left, _, _ = read_run(chunks, chunk)
    rows = tl.arange(0, _CHUNK)
    i, j, exists = rows[:, None], rows[None, :], rows < left
    queries = convolved + first * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
    q = _load_rows(queries, left, CHANNELS, KEY_DIM, KEY_BLOCK)
    k = _load_rows(queries + KEY_HEADS * KEY_DIM, left, CHANNELS, KEY_DIM, KEY_BLOCK)

    own = gates + (first + rows) * GATES_STRIDE + head
    strengths = tl.sigmoid(tl.load(own, exists, other=0).to(tl.float32))
    steps = tl.load(own + HEADS, exists, other=0)
    logs = log_decay(steps, tl.load(log_rates + head), tl.load(step_bias + head))
    logs = tl.where(exists, tl.where(logs < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, logs), 0)
    sums = tl.cumsum(logs, 0)
    since = decays + tl.program_id(0) * (2 * _CHUNK) + rows
    tl.store(since, tl.exp(sums))
    tl.store(since + _CHUNK, tl.exp(tl.sum(tl.where(rows == _CHUNK - 1, sums, 0)) - sums))

    between = tl.exp(tl.where(i >= j, sums[:, None] - sums[None, :], -float("inf")))
    cells = squares + (first * HEADS + head) * (2 * _CHUNK) + (i * (HEADS * 2 * _CHUNK) + j)
    tl.store(cells + _CHUNK, tl.dot(q, tl.trans(k)) * between, i < left)
    lower = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * strengths[:, None], 0)
    tl.store(cells, _invert(lower, i, j) * strengths[None, :], i < left)


@triton.jit
def _invert(lower: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """(I + lower)^-1, by doubling the diagonal blocks that are inverted.

    A series of powers would take no fewer products, and grows without bound where keys repeat.
    """
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0)).to(tl.float16)
    negated = (-lower).to(tl.float16)
    for level in tl.static_range(1, _LEVELS):
        corners = tl.dot(tl.dot(inverse, negated).to(tl.float16), inverse)
        inverse = tl.where((i ^ j) >> level == 1, corners.to(tl.float16), inverse)
    return inverse


@triton.jit
def scan_kernel(
    runs: tl.tensor,
    legs: tl.tensor,
    chunks: tl.tensor,
    convolved: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    matrices: tl.tensor,
    SLOT_WORDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    FEATURES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Takes some rows of one head's state through a run."""
    features, head = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES), tl.program_id(1)
    keys, rows = tl.arange(0, KEY_BLOCK), tl.arange(0, _CHUNK)
    inside = (features < DIM)[:, None] & (keys < KEY_DIM)
    v_at = 2 * KEY_HEADS * KEY_DIM + head * DIM + features + rows[:, None] * CHANNELS
    for run in range(tl.program_id(2), tl.load(runs), tl.num_programs(2)):
        chunk = tl.load(runs + 1 + 3 * run)
        _, _, slot, start = read_run(chunks, chunk)
        cells = head * (DIM * KEY_DIM) + features[:, None] * KEY_DIM + keys
        state = tl.load(matrices + slot * SLOT_WORDS + cells, inside & (start > 0), 0)
        for leg in range(tl.load(runs + 2 + 3 * run), tl.load(runs + 3 + 3 * run)):
            first, count, target, _position = read_run(legs, leg)
            for before in tl.range(0, count, _CHUNK, num_stages=STAGES):
                token, left = first + before, count - before
                queries = convolved + token * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
                q = _load_rows(queries, left, CHANNELS, KEY_DIM, KEY_BLOCK)
                k = _load_rows(queries + KEY_HEADS * KEY_DIM, left, CHANNELS, KEY_DIM, KEY_BLOCK)
                values = convolved + token * CHANNELS + v_at
                exists = (rows < left)[:, None] & (features < DIM)
                v = tl.load(values, exists, other=0)
                square = squares + (token * HEADS + head) * (2 * _CHUNK)
                solved = _load_rows(square, left, HEADS * 2 * _CHUNK, _CHUNK, _CHUNK)
                scores = _load_rows(square + _CHUNK, left, HEADS * 2 * _CHUNK, _CHUNK, _CHUNK)
                own = decays + ((chunk + before // _CHUNK) * HEADS + head) * (2 * _CHUNK)
                since, until = tl.load(own + rows), tl.load(own + _CHUNK + rows)
                whole = tl.load(own + _CHUNK - 1)

                rounded = state.to(tl.float16)
                recalled = (tl.dot(rounded, tl.trans(k)) * -since).to(tl.float16)
                results = tl.dot(rounded, tl.trans(q)) * since
                # V has a product of its own, as Triton fetches only such operands asynchronously.
                updates = tl.dot(recalled, tl.trans(solved), tl.dot(tl.trans(v), tl.trans(solved)))
                results = tl.dot(updates.to(tl.float16), tl.trans(scores), results)
                state = tl.dot((updates * until).to(tl.float16), k, state * whole)
                tl.store(values, tl.trans(results), exists)
            tl.store(matrices + target * SLOT_WORDS + cells, state, inside)
            chunk += tl.cdiv(count, _CHUNK)


@triton.jit
def norm_kernel(
    legs: tl.tensor,
    chunks: tl.tensor,
    convolved: tl.tensor,
    qkv: tl.tensor,
    norm: tl.tensor,
    histories: tl.tensor,
    out: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    SLOT_WORDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Nobody reads the histories any more, so the first programs also store those of the legs."""
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if chunk >= tl.load(chunks):
        return
    first, left, _, _ = read_run(chunks, chunk)
    features, rows = tl.arange(0, BLOCK)[None, :], tl.arange(0, _CHUNK)[:, None]
    results = convolved + first * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * DIM
    x = _load_rows(results, left, CHANNELS, DIM, BLOCK).to(tl.float32) * KEY_DIM**-0.5
    z = _load_rows(qkv + first * QKV_STRIDE + CHANNELS + head * DIM, left, QKV_STRIDE, DIM, BLOCK)
    normed = gated_norm(x, tl.load(norm + features, features < DIM), z, DIM, EPS)
    cells = out + (first * HEADS + head) * DIM + (rows * (HEADS * DIM) + features)
    tl.store(cells, normed, (rows < left) & (features < DIM))

    if chunk < tl.load(legs):
        SHARE: tl.constexpr = next_power_of_2((CHANNELS + HEADS - 1) // HEADS)
        begin, count, slot, start = read_run(legs, chunk)
        columns = head * SHARE + tl.arange(0, SHARE)[None, :]
        last = count - WIDTH + tl.arange(0, next_power_of_2(WIDTH))[:, None]
        wanted = (columns < CHANNELS) & (last < count)
        newest = tl.load(qkv + (begin + last) * QKV_STRIDE + columns, wanted)
        history = histories + slot * (2 * SLOT_WORDS) + (start + last) % WIDTH * CHANNELS
        tl.store(history + columns, newest, wanted)


@triton.jit
def _load_rows(
    corner: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A chunk's, with zeros past `count`, so that nothing of the next run comes in."""
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    return tl.load(corner + (rows * STRIDE + columns), (rows < count) & (columns < SIZE), other=0)
