"""What delta_step.cu computes, in Triton and with no log, for any card, size and 16-bit type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.base import batch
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

_PLACE_FIELDS, _POSITION = map(tl.constexpr, (batch.PLACE_FIELDS, batch.POSITION))
_PROGRAMS_PER_SM = 8
_WARPS = 8


class GeneralStep:
    log_tokens = 0  # it stores its matrices at every step

    def __init__(self, spec: DeltaNetSpec, sm_count: int) -> None:
        self._spec, self._most_programs = spec, _PROGRAMS_PER_SM * sm_count

    def keep(self, runs: Tensor, tickets: Tensor, saved: Operands, accepted: Tensor) -> None:
        """Takes the states past the accepted tokens, from the inputs that were saved."""
        self(runs, tickets, saved, None, accepted=accepted)

    def __call__(
        self,
        runs: Tensor,
        tickets: Tensor,
        operands: Operands,
        out: Tensor | None,
        saved: Tensor | None = None,
        accepted: Tensor | None = None,
    ) -> None:
        spec, (qkv, apart, heads, places, _) = self._spec, operands
        if saved is not None:
            torch.cat([qkv] if apart is None else [qkv, apart], dim=1, out=saved)
        gates, matrices = operands.gate_columns(spec), operands.matrices()
        step_kernel[(min(len(qkv) * spec.value_heads, self._most_programs),)](
            *(runs, qkv, gates, heads.conv, heads.log_rates, heads.step_bias, heads.norm.weight),
            *(places, matrices, operands.histories(spec), tickets, out, accepted),
            *(saved is None, qkv.stride(0), gates.stride(0), matrices.stride(0)),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim),
            *(padded(spec.key_dim), padded(spec.value_dim), spec.conv_width, spec.norm_eps),
            num_warps=_WARPS,
            num_stages=1,
        )


@triton.jit(do_not_specialize_on_alignment=["places", "accepted"])
def step_kernel(
    runs: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    conv: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    norm: tl.tensor,
    places: tl.tensor,
    matrices: tl.tensor,
    histories: tl.tensor,
    tickets: tl.tensor,
    out: tl.tensor,
    accepted: tl.tensor,
    STORES: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    SLOT_WORDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    keys, values = tl.arange(0, KEY_BLOCK), tl.arange(0, BLOCK)
    is_key, is_value = keys < KEY_DIM, values < DIM
    for item in range(tl.program_id(0), tl.load(runs) * HEADS, tl.num_programs(0)):
        first, count, slot, _ = read_run(runs, item // HEADS)
        start = tl.where(slot > 0, tl.load(places + first * _PLACE_FIELDS + _POSITION), 0)
        if accepted is not None:
            count = 1 + tl.load(accepted + item // HEADS).to(tl.int32)
        head = item % HEADS
        q_at = head // GROUP * KEY_DIM + keys
        k_at, v_at = KEY_HEADS * KEY_DIM + q_at, 2 * KEY_HEADS * KEY_DIM + head * DIM + values
        run = qkv + first * QKV_STRIDE, histories + slot * (2 * SLOT_WORDS), start
        cells = matrices + slot * SLOT_WORDS + (head * DIM + values[:, None]) * KEY_DIM + keys
        inside = is_value[:, None] & is_key
        state = tl.load(cells, inside & (start > 0), other=0)
        for t in range(count):
            q = unit_length(_convolve(run, t, conv, q_at, is_key, QKV_STRIDE, CHANNELS, WIDTH))
            k = unit_length(_convolve(run, t, conv, k_at, is_key, QKV_STRIDE, CHANNELS, WIDTH))
            v = _convolve(run, t, conv, v_at, is_value, QKV_STRIDE, CHANNELS, WIDTH)
            own = gates + (first + t) * GATES_STRIDE + head
            rate, bias = tl.load(log_rates + head), tl.load(step_bias + head)
            state *= tl.exp(log_decay(tl.load(own + HEADS), rate, bias))
            update = tl.sigmoid(tl.load(own).to(tl.float32)) * (v - tl.sum(state * k, 1))
            state += update[:, None] * k
            if out is not None:
                z = tl.load(qkv + (first + t) * QKV_STRIDE + HEADS * DIM + v_at, is_value)
                result = tl.sum(state * q, 1) * KEY_DIM**-0.5
                result = gated_norm(result, tl.load(norm + values, is_value), z, DIM, EPS)
                tl.store(out + ((first + t) * HEADS + head) * DIM + values, result, is_value)
        if STORES:
            # Value heads share their key head's history, so the last to have read it stores it.
            tl.debug_barrier()
            is_last = tl.atomic_add(tickets + item // GROUP, 1, sem="relaxed") == GROUP - 1
            tl.store(tickets + item // GROUP, 0, is_last)
            if slot > 0:
                tl.store(cells, state, inside)
                _remember(run, count, q_at, is_key & is_last, QKV_STRIDE, CHANNELS, WIDTH)
                _remember(run, count, k_at, is_key & is_last, QKV_STRIDE, CHANNELS, WIDTH)
                _remember(run, count, v_at, is_value, QKV_STRIDE, CHANNELS, WIDTH)


@triton.jit
def _convolve(
    run: tl.tuple,
    t: tl.tensor,
    conv: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    inputs, history, start = run
    sums = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(WIDTH):
        at = t + 1 - WIDTH + tap
        row = tl.where(at < 0, history + (start + at) % WIDTH * CHANNELS, inputs + at * STRIDE)
        x = tl.load(row + columns, inside & (start + at >= 0), other=0).to(tl.float32)
        sums += x * tl.load(conv + tap * CHANNELS + columns, inside, other=0).to(tl.float32)
    return silu(sums)


@triton.jit
def _remember(
    run: tl.tuple,
    count: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Stores the run's last inputs, and zeros for positions before the first."""
    inputs, history, start = run
    ats = count - WIDTH + tl.arange(0, next_power_of_2(WIDTH))[:, None]
    wanted = inside & (ats < count)
    x = tl.load(inputs + ats * STRIDE + columns, wanted & (ats >= 0), other=0)
    cells = history + (start + ats + WIDTH) % WIDTH * CHANNELS + columns
    tl.store(cells, x, wanted & ((ats >= 0) | (start + ats < 0)))
