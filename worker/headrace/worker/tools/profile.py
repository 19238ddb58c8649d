"""Traces a step on the GPU, and measures the card's two limits to hold it against."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

from headrace.worker.model.specs import DeltaNetSpec, LayerSpec, ModelSpec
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
    itemsize = weights.embedding.itemsize
    known_bytes = {
        f"{kernel}_{each.name}": each.weight_bytes(itemsize)
        for kernel in ("matvec", "matmul")
        for each in spec.distinct_products
    }
    tokens = step.rows * step.new_tokens
    known_bytes |= {
        f"grouped_{each.name}": round(each.weight_bytes(itemsize) * experts.share_read(tokens))
        for experts, products in spec.distinct_experts.items()
        for each in products
        if each.experts
    }
    if step.new_tokens == 1:
        kv_bytes, state_bytes = rig.forward.pools.bytes_per_layer(step.rows, step.context)
        known_bytes |= dict.fromkeys(["delta_step", "step_kernel"], state_bytes)
        known_bytes |= {} if step.shared else {"decode_attention": kv_bytes}
    per_token = sum(_multiplications(spec, layer, step) for layer in spec.layers)
    per_row = step.new_tokens * per_token + spec.vocab_size * spec.hidden_size
    return Breakdown(
        kernels=attribute(spans, _STEPS, known_bytes),
        step_s=untraced_s,
        step_bytes=step_bytes,
        step_flops=2 * step.rows * per_row,
        bytes_per_s=_read_rate(),
        flops_per_s=_arithmetic_rate(weights.embedding.dtype),
    )


def _multiplications(spec: ModelSpec, layer: LayerSpec, step: Step) -> float:
    """For the step's average token."""
    mixer, chosen = layer.mixer, layer.experts.chosen if layer.experts else 0
    if isinstance(mixer, DeltaNetSpec):
        mixing = 3.0 * mixer.value_heads * mixer.key_dim * mixer.value_dim
    else:
        keys = np.arange(step.context - step.new_tokens, step.context) + 1
        seen = float(np.minimum(keys, mixer.window or step.context).mean())
        mixing = 2 * seen * mixer.heads * mixer.head_dim
    sizes = (
        each.outputs * each.inputs * (chosen if each.experts else 1)
        for each in spec.products(layer)
    )
    return mixing + sum(sizes)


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
