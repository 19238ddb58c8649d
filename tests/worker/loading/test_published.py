"""Folders as they are published, which is often not as transformers saves them today."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from headrace.wire.errors import StartupError
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.tools.quantize.recipe import Recipe, quantize
from tests.bench.shapes import LARGE_SHAPES, shape_fields
from tests.checkpoints import TINY, VARIANTS, randomize, tiny_variant
from tests.worker.engine import Engine, random_prompts, reference_model
from tests.worker.model.test_families import assert_like

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
GEMMA3_27B = {  # whose text_config leaves the rest to transformers' defaults
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 62,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "query_pre_attn_scalar": 168,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}


def spec_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_spec(folder)


def all_values(folder):
    weights = load_weights(Checkpoint(folder), read_spec(folder), CpuDevice(), torch.float32)
    tensors = [weights.embedding, weights.head.weight, weights.final_norm.weight]
    for layer in weights.layers:
        tensors += [each.weight for each in [*layer.linears.values(), *layer.norms.values()]]
    return torch.cat([each.flatten() for each in tensors])


@pytest.mark.parametrize(
    "fields",
    [
        *({"model_type": each} for each in ("mixtral", "qwen3_moe", "granitemoe", "gpt_oss")),
        *({"model_type": each} for each in ("gemma2", "gemma3_text", "gemma3")),
        {"model_type": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": None},
        {"model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 2e4},
        {"model_type": "gemma4", "text_config": {"hidden_size_per_layer_input": 0}},
        GEMMA3_27B,
        *({"model_type": each} for each in ("qwen3_5", "qwen3_5_moe", "qwen3_next")),
        {"model_type": "qwen3_5_text", "full_attention_interval": 2, "output_gate_type": "swish"},
        *map(shape_fields, LARGE_SHAPES),
    ],
    ids=lambda fields: fields["model_type"],
)
def test_omitted_and_older_keys_mean_what_transformers_saves_for_them(tmp_path, fields):
    published = spec_of(tmp_path, fields)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_spec(tmp_path) == published


@pytest.mark.parametrize("variant", ["mixtral", "qwen3-moe", "granitemoe"])
def test_experts_as_transformers_holds_them_in_memory(tmp_path, variant):
    expected = all_values(folder := tiny_variant(tmp_path, variant))
    in_memory = {name: each.clone() for name, each in reference_model(folder).state_dict().items()}
    assert in_memory.keys() != load_file(folder / "model.safetensors").keys()
    save_file(in_memory, folder / "model.safetensors")
    assert all_values(folder).equal(expected)


@pytest.mark.parametrize(("wrapper", "variant"), [("gemma3", "gemma3"), ("gemma4", "gemma4-moe")])
def test_a_multimodal_wrapper_under_each_of_its_prefixes(tmp_path, wrapper, variant, caplog):
    torch.manual_seed(0)
    text = TINY | deepcopy(VARIANTS[variant][1]) | {"pad_token_id": 0}
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=VISION)
    randomize(model := AutoModelForImageTextToText.from_config(config).requires_grad_(False))
    model.save_pretrained(tmp_path)
    engine = Engine(tmp_path, keep_logits=True, kv_blocks=4)
    assert engine.capacity.max_model_len == TINY["max_position_embeddings"]
    assert_like(model.eval(), engine, random_prompts([30], 320), 2)
    expected, newer = all_values(tmp_path), model.state_dict()
    del newer["lm_head.weight"]
    assert any(name.startswith("model.vision_tower.") for name in newer)
    older = {
        name.removeprefix("model.").replace("language_model.", "language_model.model."): each
        for name, each in newer.items()
    }
    for tensors in (newer, older):
        save_file(tensors, tmp_path / "model.safetensors")
        assert all_values(tmp_path).equal(expected)
    assert "unused" not in caplog.text


GEMMA4 = shape_fields("gemma-4-26b-a4b")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gemma4"}, "hidden_size_per_layer_input .* E2B and E4B"),
        (GEMMA4 | {"num_kv_shared_layers": 18}, "num_kv_shared_layers"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        (GEMMA4 | {"per_layer_config": {"05": {"sliding_window": 9}}}, "`sliding_window`"),
        (GEMMA4 | {"top_k_experts": None}, "missing required field `top_k_experts`"),
        (GEMMA4 | {"layer_types": ["full_attention"]}, "1 entries for 30 layers"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "text_config": {"hidden_activation": "relu"}}, "'relu'"),
        ({"model_type": "gemma3", "text_config": 7}, "Expected `object`.*text_config"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "type = 'sigmoid'"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate = False"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "5 does not divide 32"),
        ({"model_type": "qwen3_next", "num_hidden_layers": 3}, "without 'full_attention'"),
        (shape_fields("qwen3.5-4b", 2, layer_types=["full_attention", "mamba"]), "'mamba'"),
        ({"model_type": "gemma3n"}, "'gemma3n' is not supported; these are: gemma2, "),
        ({"model_type": "_multimodal"}, "'_multimodal' is not supported"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "cannot choose 9 of 8 experts"),
        ({"model_type": "mixtral", "partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"model_type": "mixtral", "quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4'"),
        (TINY | {"model_type": "phi3", "partial_rotary_factor": 0.2}, "RoPE turns pairs"),
    ],
)
def test_what_is_left_out_is_refused_from_its_config_alone(tmp_path, fields, cause):
    with pytest.raises(StartupError, match=rf"config\.json: .*{cause}"):
        spec_of(tmp_path, fields)


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "qwen3_5"])
def test_quantize_refuses_by_name_and_writes_nothing(tmp_path, family):
    spec_of(tmp_path, {"model_type": family})
    with pytest.raises(StartupError, match=f"quantize does not support model_type '{family}'"):
        quantize(tmp_path, tmp_path / "out", Recipe(bits=4, calibration_tokens=1))
    assert not (tmp_path / "out").exists()
