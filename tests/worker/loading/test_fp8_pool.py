from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.settings import EngineSettings
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.fill import load_weights
from headrace.worker.start.choices import served_spec
from tests.checkpoints import edit_tensors, tiny_checkpoint, tiny_variant
from tests.worker.engine import Engine, random_prompts, relative_error

ATTENTION = "model.layers.0.self_attn"


def logits(folder, **settings):
    engine = Engine(folder, keep_logits=True, kv_blocks=8, **settings)
    return engine.generate(random_prompts([40], 320), 1)[0].logits[0]


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_stored_scales_bring_keys_and_values_into_range(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, num_hidden_layers=1)
    expected = logits(folder, kv_cache_dtype="fp8")
    # The same model, but its keys would be clipped and its values would vanish.
    q, k = ("q_norm", "k_norm") if family == "qwen3" else ("q_proj", "k_proj")
    factors = {q: 2.0**-12, k: 2.0**12, "v_proj": 2.0**-12, "o_proj": 2.0**12}
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, **{n: t * factors.get(n.split(".")[-2], 1) for n, t in tensors.items()})
    assert relative_error(logits(folder, kv_cache_dtype="fp8"), expected) > 0.2
    scales = {f"{ATTENTION}.k_scale": 3000.0, f"{ATTENTION}.v_proj.v_scale": 0.0002}
    edit_tensors(folder, **{name: torch.tensor(scale) for name, scale in scales.items()})
    assert relative_error(logits(folder, kv_cache_dtype="fp8"), expected) < 1e-5


@pytest.mark.parametrize("variant", ["gpt-oss", "gemma2", "gemma3", "gemma4-moe", "phi4-mini"])
def test_scales_change_nothing_but_the_rounding(tmp_path, variant):
    """With sinks, biases, caps, post-norms, norms of 1 + weight, a V norm and partial RoPE."""
    folder = tiny_variant(tmp_path, variant)
    expected = logits(folder)
    scales = {f"{ATTENTION}.k_scale": 4.0, f"{ATTENTION}.v_scale": 1000.0}
    edit_tensors(folder, **{name: torch.tensor(scale) for name, scale in scales.items()})
    spec = served_spec(folder, EngineSettings(kv_cache_dtype="fp8"))
    folded = load_weights(Checkpoint(folder), spec, CpuDevice(), torch.float32)
    engine = Engine(folder, keep_logits=True, kv_blocks=8)  # whose pool does not round
    layers = engine.runner.forward.decoder.weights.layers
    layers[0] = replace(folded.layers[0], spec=layers[0].spec)
    (answer,) = engine.generate(random_prompts([40], 320), 1)
    assert relative_error(answer.logits[0], expected) < 1e-5


def test_packed_weights_take_the_scales_and_keep_their_zeros(tmp_path):
    folder, device = tiny_checkpoint(tmp_path, "llama", num_hidden_layers=1), CpuDevice()
    edit_tensors(folder, **{f"{ATTENTION}.kv_scale": torch.tensor([4.0])})
    device.keeps_packed = True
    words = []
    for kv_cache_dtype in ("auto", "fp8"):
        settings = EngineSettings(quantization="int8", kv_cache_dtype=kv_cache_dtype)
        spec = served_spec(folder, settings)
        (layer,) = load_weights(Checkpoint(folder), spec, device, torch.bfloat16).layers
        words.append(
            torch.cat([layer.mixer.qkv.weight.scales[0], layer.mixer.out.weight.scales[0]])
        )
    ratios = words[1].view(torch.float32) / words[0].view(torch.float32)
    assert ratios.tolist() == [4] * 64 + [0.25] * 64 + [4] * 64
    assert torch.equal(words[0] & 0xFF, words[1] & 0xFF)


def test_a_large_k_bias_is_warned_of(tmp_path, caplog):
    folder = tiny_checkpoint(tmp_path, "qwen2")
    logits(folder, kv_cache_dtype="fp8")
    edit_tensors(folder, **{"model.layers.1.self_attn.k_proj.bias": torch.full([32], -200.0)})
    logits(folder)
    assert "may ruin" not in caplog.text
    logits(folder, kv_cache_dtype="fp8")
    assert "may ruin" in caplog.text and "in layers 1." in caplog.text
