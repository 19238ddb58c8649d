"""What a checkpoint calls the parts of the decoder."""

from itertools import accumulate
from typing import NamedTuple

from headrace.worker.loading.config import ModelConfig
from headrace.worker.loading.reader import Span

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
# A tensor under one of these is part of the decoder's arithmetic.
MODULES = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")


class Part(NamedTuple):
    """Of one module's matrix."""

    module: str
    outputs: Span
    inputs: Span


def own_span(config: ModelConfig, size: int) -> Span:
    return Span(config.rank * size, size, config.ranks * size)


def layer_matrices(config: ModelConfig, layer: int) -> dict[str, list[Part]]:
    """What each of `Layer`'s matrices is stacked from, by its field."""
    attention, mlp = (f"model.layers.{layer}.{block}" for block in ("self_attn", "mlp"))
    hidden = Span.all(config.hidden_size)
    q, kv = (own_span(config, n * config.head_dim) for n in (config.heads, config.kv_heads))
    wide = own_span(config, config.mlp_size)

    def stacked(block: str, merged: str, **modules: Span) -> list[Part]:
        if not config.merged_tensors:
            return [Part(f"{block}.{name}", span, hidden) for name, span in modules.items()]
        *starts, whole = accumulate((span.whole for span in modules.values()), initial=0)
        spans = [
            Span(start + span.start, span.size, whole)
            for start, span in zip(starts, modules.values(), strict=True)
        ]
        spans = spans if config.ranks > 1 else [Span.all(whole)]
        return [Part(f"{block}.{merged}", span, hidden) for span in spans]

    return {
        "qkv": stacked(attention, "qkv_proj", q_proj=q, k_proj=kv, v_proj=kv),
        "out": [Part(f"{attention}.o_proj", hidden, q)],
        "gate_up": stacked(mlp, "gate_up_proj", gate_proj=wide, up_proj=wide),
        "down": [Part(f"{mlp}.down_proj", hidden, wide)],
    }


def layer_norms(layer: int) -> tuple[str, str]:
    """Attention's, then the MLP's."""
    at = f"model.layers.{layer}"
    return f"{at}.input_layernorm.weight", f"{at}.post_attention_layernorm.weight"


def qk_norms(layer: int) -> tuple[str, str]:
    at = f"model.layers.{layer}.self_attn"
    return f"{at}.q_norm.weight", f"{at}.k_norm.weight"


def kv_scale(layer: int, of: str) -> list[str]:
    """Where quantizers put the scale of "k" or "v" in an FP8 cache."""
    homes = [f"{of}_scale", f"{of}_proj.{of}_scale", f"attn.{of}_scale", "kv_scale"]
    return [f"model.layers.{layer}.self_attn.{home}" for home in homes]
