"""What speculation changes in the worker's start."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from headrace.wire.arithmetic import ceil_div
from headrace.wire.drafts import FEW_TOKENS, DraftCosts, DraftLimits
from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.wire.settings import NGRAM, EngineSettings
from headrace.worker.base.batch import Limits
from headrace.worker.base.packed import Packed
from headrace.worker.model.specs import AttentionSpec, ModelSpec
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.placing import Placer
from headrace.worker.start.choices import served_spec
from headrace.worker.start.sizing import TYPICAL_TOKENS
from headrace.worker.step.forward import Forward

_FORCED = DraftLimits()
# Steps are padded to these rows. Each takes a graph for each number of drafts.
_ROWS = (*_FORCED.rows, 6, 8, 12, 16, 24, 32, 48, 64)

# A GPU's figures are fitted to steps on an H100, which tests/worker/speculation/test_costs.py has.
# By kind of device: the share of a step that each further token adds, and the bytes of weights
# that could be read in the time that a layer's launches take.
_TOKEN_COST = {"cuda": 0.0023, "cpu": 0.2}
_LAYER_BYTES = {"cuda": 40 << 20, "cpu": 2 << 20}
_FIXED_COST = 0.02
_DEAR_TOKENS, _DEAR_TOKEN_COST = 32, 0.0022  # On a GPU, the first so many tokens cost so much more.
# Beyond so many, reading the weights no longer hides the arithmetic, and each costs so much more.
_HIDDEN_TOKENS, _BARE_TOKEN_COST = 256, 0.003
_PACKED_TOKEN_COST = 0.008  # Smaller weights are no less work to multiply by.
_HEAD_LAYERS = 14  # On a GPU, a head's many small kernels take as long as so many layers' launches.
# Beyond FEW_TOKENS: for a quantized model, and in launches for a head's copy of the output head.
_LARGE_PACKED_STEP_COST, _LARGE_PASS_LAYERS = 0.15, 29
# What a draft pays of reading its history: if it shares one read, and if only the cache helps.
_SHARED_READ, _OWN_READ = 0.22, 2 / 3
# So many query heads of up to 128 features share a read in our decode attention.
_SHARING_HEADS = 32


def draft_model(
    settings: EngineSettings, served_folder: Path, served: ModelSpec
) -> list[tuple[Path, ModelSpec]]:
    """A list of one, or an empty one if drafts come from no model.

    Its spec has the served model's `vocab_size`, so that each reads every token of the other.
    """
    if settings.speculate in (None, NGRAM):
        return []
    folder = Path(settings.speculate)
    spec = served_spec(folder, structs.replace(settings, quantization=None))
    if spec.recurrent:
        raise StartupError(
            f"--speculate: {folder} has recurrent layers, which a draft model may not have; "
            f"use {NGRAM}, or a model with attention alone"
        )
    if spec.vocab_size != served.vocab_size and not _share_tokens(folder, served_folder):
        raise StartupError(
            f"--speculate: {folder} has another vocabulary: "
            f"its vocab_size is {spec.vocab_size}, and the served model's {served.vocab_size}; "
            "they may differ only if the two have a tokenizer.json with the same tokens"
        )
    return [(folder, replace(spec, vocab_size=served.vocab_size))]


def _share_tokens(*folders: Path) -> bool:
    """The server compares the added tokens."""
    files = [folder / "tokenizer.json" for folder in folders]
    if not all(file.is_file() for file in files):
        return False
    models = [read_json(file).get("model") for file in files]
    one, other = (each.get("vocab") if isinstance(each, dict) else None for each in models)
    return bool(one) and one == other


def with_drafts(limits: Limits, counts: tuple[int, ...] = _FORCED.counts) -> Limits:
    """With --speculate: every row can have the fewest of the drafter's `counts`, up to 64 rows."""
    width = 1 + min(counts)
    most = max(
        _FORCED.rows[-1], min(_ROWS[-1], limits.max_running, limits.max_batch_tokens // width)
    )
    rows = (*(each for each in _ROWS if each < most), most)
    tokens = max(_FORCED.tokens, most * width)
    return replace(limits, drafts=DraftLimits(rows, counts, tokens, has_drafter=True))


def with_room_for_drafts(limits: Limits) -> Limits:
    """The buffers count each draft as a row."""
    return replace(
        limits,
        max_model_len=max(limits.max_model_len, _FORCED.tokens),
        max_running=max(limits.max_running, limits.drafts.tokens),
        max_batch_tokens=max(limits.max_batch_tokens, limits.drafts.tokens),
    )


def keep_room_for_drafts(served: Forward) -> None:
    """Recurrent layers make their buffers in their first speculative step. The pools must know."""
    rows, width = served.limits.drafts.shapes()[0]
    Placer(served).stage_padding(rows, 0, width, drawing=width)
    served.launch(rows * width)


def estimate_costs(served: Forward, drafter: Drafter) -> DraftCosts:
    """Uses sizes and no clock, so that the same requests always get the same steps."""
    kind, weights, limits = served.device.torch.type, served.decoder.weights, served.limits.drafts
    packed, on_gpu = isinstance(weights.layers[0].mixer.qkv.weight, Packed), kind == "cuda"
    step = weights.step_bytes() + len(weights.layers) * _LAYER_BYTES[kind]
    per_token = _PACKED_TOKEN_COST if packed and on_gpu else _TOKEN_COST[kind]

    def beyond(tokens: int) -> float:
        experts = (weights.step_bytes(max(tokens, 1)) - weights.step_bytes()) / step
        dear = min(tokens, _DEAR_TOKENS) * _DEAR_TOKEN_COST
        dear += max(tokens - _HIDDEN_TOKENS, 0) * _BARE_TOKEN_COST
        return experts + on_gpu * dear + (packed and tokens > FEW_TOKENS) * _LARGE_PACKED_STEP_COST

    per_key = served.pools.bytes_read(np.array([TYPICAL_TOKENS])) / TYPICAL_TOKENS / step
    mixers, reread = served.decoder.mixers, _OWN_READ
    if on_gpu and limits.has_drafter and mixers.follow_places:
        reread = max(share_reread(each, max(limits.counts)) for each in mixers)
    # The pass in which accepted tokens enter the states has a launch for each layer.
    keeping = len(served.pools.states) * _LAYER_BYTES[kind] / 5
    heads_launch = _LAYER_BYTES[kind] if on_gpu and drafter.upkeep_bytes else 0
    keeping += drafter.upkeep_bytes + _HEAD_LAYERS * heads_launch
    return DraftCosts(
        fixed=_FIXED_COST + keeping / step,
        per_pass=(drafter.pass_bytes + drafter.pass_layers * _LAYER_BYTES[kind]) / step,
        per_token=per_token,
        per_reread=per_key * reread,
        per_key=per_key,
        per_drafters_key=drafter.key_bytes / step,
        per_state=served.pools.state_traffic_bytes / 2 / step,
        by_tokens=tuple(map(beyond, range(1 + limits.tokens))),
        one_pass=drafter.one_pass,
        prior=drafter.prior,
        offers_lookup=drafter.is_model,
        per_large_pass=_LARGE_PASS_LAYERS * heads_launch / step,
    )


def share_reread(spec: AttentionSpec, drafts: int) -> float:
    """What each draft pays of reading its history. Large GQA groups leave room for few of them."""
    at_once = _SHARING_HEADS // ceil_div(spec.head_dim, 128) // (spec.heads // spec.kv_heads)
    further_reads = drafts // max(at_once, 1)
    return _SHARED_READ + (_OWN_READ - _SHARED_READ) * further_reads / drafts
