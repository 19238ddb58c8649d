"""Experts in Triton, for any card, shape and number format. The twin is in backends/plain."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.base import batch
from headrace.worker.base.packed import Packed
from headrace.worker.kernels.experts.routing import Routing
from headrace.worker.kernels.fused import gated
from headrace.worker.kernels.gemm.packed_matmul import widened_tile
from headrace.worker.model.weights import ExpertsWeights, Linear

_ROW, _PLACE_FIELDS = tl.constexpr(batch.ROW), tl.constexpr(batch.PLACE_FIELDS)
_FEW_MEMBERS = 16  # of an average expert
_FEATURES = tl.constexpr(1024)  # that one program sums


def choose(
    logits: Tensor,
    shared_logits: Tensor | None,
    experts: ExpertsWeights,
    places: Tensor,
    spare_row: int,
    routing: Routing,
) -> None:
    """Fills the routing from the router's product, before its bias and scale."""
    spec, router = experts.spec, experts.router
    if routing.shared is not None:
        routing.shared.zero_()
    choose_kernel[(len(logits),)](
        *(logits, shared_logits, router.bias, experts.scales, places),
        *(routing.counts, routing.members, routing.picks, routing.weights, routing.shared_weights),
        *(spare_row, router.scale, spec.renormalize, spec.count, spec.chosen),
        *(spec.held.start, len(spec.held)),
        num_warps=1,
    )


def product(x: Tensor, linear: Linear, routing: Routing, first: bool) -> Tensor:
    """The first product gathers its tokens, and ends in the GLU."""
    weight, held, rows = linear.weight, len(routing.counts), routing.picks.numel()
    outputs, inputs = weight.shape[0] // held // (2 if first else 1), weight.shape[1]
    if isinstance(weight, Packed):
        packing = weight.packing
        tensors: tuple[Tensor, Tensor | None] = weight.codes, weight.scales
        form = packing.bits, packing.floating, packing.group or inputs
        columns = math.gcd(64, inputs, packing.group or 0)
    else:
        tensors, form, columns = (weight, None), (16, False, 0), 64
    tokens, features = (16, 32) if rows <= _FEW_MEMBERS * held else (64, 64)
    out = x.new_empty(rows, outputs)
    most_tiles = min(held, rows) + rows // tokens
    grouped_kernel[(most_tiles * triton.cdiv(outputs, features),)](
        *(x, *tensors, linear.bias, routing.counts, routing.members, routing.starts, out),
        *(len(routing.picks), first, *linear.glu, held, outputs, inputs, *form),
        *(columns, features, tokens),
    )
    return out


def combine(results: Tensor, routing: Routing, scale: float, residual: Tensor) -> None:
    (tokens, size), chosen = residual.shape, routing.picks.shape[1]
    combine_kernel[tokens, triton.cdiv(size, _FEATURES.value)](
        *(results, routing.counts, routing.starts, routing.picks, routing.weights),
        *(routing.shared, routing.shared_weights, residual),
        *(scale, size, chosen, len(routing.counts)),
    )


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    shared_logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    shared_weights: tl.tensor,
    SPARE_ROW: tl.constexpr,
    SCALE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    FIRST_HELD: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, next_power_of_2(COUNT))
    exists = experts < COUNT
    if shared_weights is not None:
        tl.store(shared_weights + token, tl.sigmoid(tl.load(shared_logits + token)))
    scores = tl.load(logits + token * COUNT + experts, exists, other=0)
    if bias is not None:
        scores += tl.load(bias + experts, exists, other=0).to(tl.float32)
    scores *= SCALE
    # Ranked as integers, so that even NaN chooses distinct experts that exist.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), -0x7FFFFFFE)
    ranks = tl.full(experts.shape, CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        best = tl.argmax(tl.where(exists & (ranks == CHOSEN), keys, -0x7FFFFFFF), 0)
        ranks = tl.where(experts == best, rank, ranks)
    chosen = ranks < CHOSEN
    masses = tl.exp(scores - tl.max(tl.where(exists, scores, -float("inf")), 0))
    shares = masses / tl.sum(tl.where(chosen if RENORMALIZE else exists, masses, 0), 0)
    if expert_scales is not None:
        shares *= tl.load(expert_scales + experts, exists, other=0).to(tl.float32)

    held = experts - FIRST_HELD
    is_real = tl.load(places + token * _PLACE_FIELDS + _ROW) != SPARE_ROW
    joins = chosen & (held >= 0) & (held < HELD) & is_real
    member = tl.atomic_add(counts + held, 1, joins, sem="relaxed")
    tl.store(members + held * tl.num_programs(0) + member, token, joins)
    tl.store(picks + token * CHOSEN + ranks, tl.where(joins, member * HELD + held, -1), chosen)
    tl.store(weights + token * CHOSEN + ranks, shares, chosen)


@triton.jit(do_not_specialize=["token_count"])
def grouped_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    FIRST: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    HELD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    across: tl.constexpr = (OUTPUTS + FEATURES - 1) // FEATURES
    halves: tl.constexpr = 2 if FIRST else 1
    tile, experts = tl.program_id(0) // across, tl.arange(0, next_power_of_2(HELD))
    sizes = tl.load(counts + experts, experts < HELD, other=0)
    if FIRST and tl.program_id(0) == 0:
        tl.store(starts + experts, tl.cumsum(sizes, 0) - sizes, experts < HELD)
    tiles = (sizes + TOKENS - 1) // TOKENS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < HELD:
        start, count = tl.sum(tl.where(earlier, sizes, 0), 0), tl.load(counts + expert)
        member = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * TOKENS + tl.arange(0, TOKENS)
        # Tiles at the edge repeat the last member or row, so that no load needs a mask for that.
        source = tl.minimum(member, count - 1)
        source = tl.load(members + expert * token_count + source) if FIRST else start + source
        lines = x + source.to(tl.int64)[None, :] * INPUTS
        first_feature, cells = tl.program_id(0) % across * FEATURES, tl.arange(0, halves * FEATURES)
        rows = tl.minimum(first_feature + cells // halves, OUTPUTS - 1)
        rows = (expert.to(tl.int64) * halves + cells % halves) * OUTPUTS + rows

        sums = tl.zeros([halves * FEATURES, TOKENS], tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            inputs = tl.load(lines + columns[:, None], columns[:, None] < INPUTS, other=0)
            if scales is None:
                inside = columns[None, :] < INPUTS
                matrix = tl.load(codes + rows[:, None] * INPUTS + columns[None, :], inside, other=0)
            else:
                of_group = scales + tl.cast(first // GROUP, tl.int64) * (HELD * halves * OUTPUTS)
                words = tl.load(of_group + rows)[:, None]
                matrix = widened_tile(codes, rows, first, words, INPUTS, BITS, FLOATING, COLUMNS)
            sums = tl.dot(matrix.to(inputs.dtype), inputs, sums)
        if bias is not None:
            sums += tl.load(bias + rows).to(tl.float32)[:, None]
        results = tl.trans(sums)
        if FIRST:
            gate, up = tl.split(tl.reshape(results, [TOKENS, FEATURES, 2]))
            results = gated(gate, up, SLOPE, CUBIC, UP_OFFSET, LIMIT)
        features = (first_feature + tl.arange(0, FEATURES))[None, :]
        targets = out + (start + member).to(tl.int64)[:, None] * OUTPUTS + features
        tl.store(targets, results, (member < count)[:, None] & (features < OUTPUTS))


@triton.jit
def combine_kernel(
    results: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_weights: tl.tensor,
    residual: tl.tensor,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * _FEATURES + tl.arange(0, _FEATURES)
    if token + tl.program_id(1) == 0:
        experts = tl.arange(0, next_power_of_2(HELD))
        tl.store(counts + experts, 0, experts < HELD)
    sums = tl.zeros([_FEATURES], tl.float32)
    for choice in tl.static_range(CHOSEN):
        pick = tl.load(picks + token * CHOSEN + choice)
        row = (tl.load(starts + pick % HELD, pick >= 0) + pick // HELD).to(tl.int64)
        result = tl.load(results + row * SIZE + features, (pick >= 0) & (features < SIZE), other=0)
        sums += result.to(tl.float32) * tl.load(weights + token * CHOSEN + choice, pick >= 0, 0)
    cells, inside = token * SIZE + features, features < SIZE
    sums = tl.load(residual + cells, inside).to(tl.float32) + sums * SCALE
    if shared is not None:
        sums += tl.load(shared + cells, inside).to(tl.float32) * tl.load(shared_weights + token)
    tl.store(residual + cells, sums, inside)
