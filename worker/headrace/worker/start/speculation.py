"""What speculation changes in the worker's start."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from headrace.wire.errors import StartupError
from headrace.wire.plan import MAX_SPECULATIVE_TOKENS, DraftCosts
from headrace.wire.settings import NGRAM, EngineSettings
from headrace.worker.base.batch import Limits
from headrace.worker.base.packed import Packed
from headrace.worker.model.specs import ModelSpec
from headrace.worker.start.choices import served_spec
from headrace.worker.start.sizing import TYPICAL_TOKENS
from headrace.worker.step.forward import Forward

# By kind of device: the share of a step that each further token adds, and the bytes of weights
# that could be read in the time that a layer's launches take.
_TOKEN_COST = {"cuda": 0.012, "cpu": 0.2}
_LAYER_BYTES = {"cuda": 40 << 20, "cpu": 2 << 20}
_FIXED_COST = 0.02
_LARGE_PACKED_STEP_COST = 0.15  # quantized weights have no fused kernel beyond the small batches


def draft_model(settings: EngineSettings, served: ModelSpec) -> list[tuple[Path, ModelSpec]]:
    """A list of one, or an empty one if drafts come from no model."""
    if settings.speculate in (None, NGRAM):
        return []
    folder = Path(settings.speculate)
    spec = served_spec(folder, structs.replace(settings, quantization=None))
    if spec.vocab_size != served.vocab_size:
        raise StartupError(
            f"--speculate: {folder} has another vocabulary: "
            f"its vocab_size is {spec.vocab_size}, and the served model's {served.vocab_size}"
        )
    if spec.recurrent:
        raise StartupError(
            f"--speculate: {folder} has recurrent layers, which a draft model may not have; "
            f"use {NGRAM}, or a model with attention alone"
        )
    return [(folder, spec)]


def with_room_for_drafts(limits: Limits) -> Limits:
    """The buffers count each draft as a row."""
    sizes = ("max_model_len", "max_running", "max_batch_tokens")
    return replace(limits, **{n: max(getattr(limits, n), MAX_SPECULATIVE_TOKENS) for n in sizes})


def estimate_costs(served: Forward, draft: Forward | None = None) -> DraftCosts:
    """Uses sizes and no clock, so that the same requests always get the same steps."""
    kind = served.device.torch.type
    packed = isinstance(served.decoder.weights.layers[0].mixer.qkv.weight, Packed)

    def step(model: Forward, tokens: int = 1) -> int:
        weights = model.decoder.weights
        return weights.step_bytes(tokens) + len(weights.layers) * _LAYER_BYTES[kind]

    # A draft for each row opens about as large a share of further experts, however many rows run.
    more_experts = step(served, tokens=2) - step(served)
    token_bytes = served.pools.bytes_read(np.array([TYPICAL_TOKENS])) / TYPICAL_TOKENS
    # Accepted tokens enter the states in a pass of their own, with a launch for each layer.
    keeping = 2 * served.pools.state_bytes + len(served.pools.states) * _LAYER_BYTES[kind] / 5
    return DraftCosts(
        fixed=_FIXED_COST + keeping / step(served),
        per_draft=(more_experts + (step(draft) if draft else 0)) / step(served),
        per_token=_TOKEN_COST[kind],
        # A row's drafts read its history together, so the cache serves about a third.
        per_context_token=token_bytes * 2 / 3 / step(served),
        large_step=_LARGE_PACKED_STEP_COST if packed else 0,
    )
