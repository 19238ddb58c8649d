"""Traces a step on the GPU, and measures the card's two limits to hold it against."""

import json
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

from headrace.worker.tools.breakdown import Breakdown, Interval, attribute
from headrace.worker.tools.rig import Rig, Step

_STEPS = 10
_READ_BYTES = 1 << 30
_MATRIX_SIZE = 8192
_DEVICE_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")


def profile_step(rig: Rig, step: Step, trace: Path | None) -> Breakdown:
    untraced_s = rig.seconds(step)
    plan = rig.plan(step)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        results = rig.repeat(plan, _STEPS)
    with tempfile.TemporaryDirectory() as folder:
        trace = trace or Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    spans = [
        Interval(event["name"], event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6)
        for event in events
        if event.get("cat") in _DEVICE_EVENTS
    ]
    spec, weights, step_bytes = rig.spec, rig.forward.decoder.weights, results[0].bytes_read
    known_bytes = {
        f"{kernel}_{each.name}": each.weight_bytes(weights.embedding.itemsize)
        for kernel in ("matvec", "matmul")
        for each in spec.distinct_products
    }
    if not step.shared and step.new_tokens == 1:
        known_bytes["decode_attention"] = (step_bytes - weights.step_bytes()) // len(spec.layers)
    keys = step.context - (step.new_tokens - 1) / 2  # that a new token attends to, on average
    matrices = [each for layer in spec.layers for each in spec.products(layer)]
    per_token = sum(each.outputs * each.inputs for each in matrices)
    attention = sum(2 * keys * each.mixer.heads * each.mixer.head_dim for each in spec.layers)
    per_row = step.new_tokens * (per_token + attention) + spec.vocab_size * spec.hidden_size
    return Breakdown(
        kernels=attribute(spans, _STEPS, known_bytes),
        step_s=untraced_s,
        step_bytes=step_bytes,
        step_flops=2 * step.rows * per_row,
        bytes_per_s=_read_rate(),
        flops_per_s=_arithmetic_rate(weights.embedding.dtype),
    )


def _read_rate() -> float:
    words, piece = torch.randn(_READ_BYTES // 4, device="cuda"), 1 << 13
    sums = words.new_empty(len(words) // piece)
    # Back to back, because a timer that first overwrites the cache also times writing that back.
    read_ms = do_bench(lambda: [_read[(len(sums),)](words, sums, piece) for _ in range(10)]) / 10
    return float(_READ_BYTES / read_ms * 1e3)


def _arithmetic_rate(dtype: torch.dtype) -> float:
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype, device="cuda")
    return float(2 * _MATRIX_SIZE**3 / do_bench(lambda: matrix @ matrix.T) * 1e3)


@triton.jit
def _read(words: tl.tensor, sums: tl.tensor, PIECE: tl.constexpr) -> None:
    piece = tl.load(words + tl.program_id(0) * PIECE + tl.arange(0, PIECE))
    tl.store(sums + tl.program_id(0), tl.sum(piece))
