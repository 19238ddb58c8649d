"""Qwen3.5 and Qwen3-Next give transformers' logits from every form in which they are published."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.base.packed import Packed, round_to_nearest
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import as_stored, load_weights
from headrace.worker.loading.sharding import shard
from headrace.worker.start.choices import served_spec
from tests import packers
from tests.checkpoints import HYBRIDS, TINY, edit_config, edit_tensors, randomize, tiny_variant
from tests.worker.engine import Engine, random_prompts, reference_model, relative_error
from tests.worker.loading.test_layouts import LAYOUTS
from tests.worker.loading.test_published import all_values
from tests.worker.model.test_families import assert_like

# Halves are whole blocks of 128.
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 64,
    "attention_bias": False,
    "num_experts": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 256,
}
SMALL = {"keep_logits": True, "kv_blocks": 4, "max_running": 1, "max_batch_tokens": 16}
PROMPTS = random_prompts([20], 320)
MIXERS_AND_SHARED = ["re:.*attn.*", "re:.*shared_expert.*"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: tiny_variant(tmp_path_factory.mktemp(name), name, **WIDE) for name in HYBRIDS}


@pytest.fixture
def copy_of(originals, tmp_path):
    torch.manual_seed(0)
    return lambda name, into="quantized": shutil.copytree(originals[name], tmp_path / into)


def load(folder, packed, **settings):
    checkpoint, device = Checkpoint(folder), CpuDevice()
    spec = as_stored(served_spec(folder, EngineSettings(**settings)), checkpoint)
    device.keeps_packed = packed
    return load_weights(checkpoint, spec, device, torch.float32)


@pytest.mark.parametrize(
    ("wrapper", "name"), [("qwen3_5", "qwen3.5"), ("qwen3_5_moe", "qwen3.5-moe")]
)
def test_the_wrapper_with_its_vision_and_mtp_tensors(tmp_path, wrapper, name, caplog):
    torch.manual_seed(0)
    rope = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = TINY | deepcopy(HYBRIDS[name][1]) | {"rope_parameters": rope | {"rope_theta": 100}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    tied = wrapper == "qwen3_5"
    config = AutoConfig.for_model(
        wrapper, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    randomize(model := AutoModelForImageTextToText.from_config(config).requires_grad_(False))
    model.save_pretrained(tmp_path)
    assert_like(model.eval(), Engine(tmp_path, **SMALL), PROMPTS, 2)
    expected, published = all_values(tmp_path), model.state_dict() | {"mtp.fc.weight": torch.eye(2)}
    assert any(each.startswith("model.visual.") for each in published)
    save_file({k: v.clone() for k, v in published.items()}, tmp_path / "model.safetensors")
    assert all_values(tmp_path).equal(expected)  # its experts are stacked
    assert "unused" not in caplog.text


@pytest.mark.parametrize("layout", ["awq", "gptq-4-v2", "compressed-int4", "qwen-fp8"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_each_layout(copy_of, name, layout):
    edit_tensors(dense := copy_of(name, "dense"), **LAYOUTS[layout](folder := copy_of(name)))
    assert_like(reference_model(dense), Engine(folder, **SMALL), PROMPTS, 2)


@pytest.mark.parametrize("layout", ["gptq-4-v2", "qwen-fp8"])
@pytest.mark.parametrize("in_text_config", [False, True])
def test_a_quantized_wrapper(copy_of, layout, in_text_config):
    folder, dense = copy_of("qwen3.5-moe"), copy_of("qwen3.5-moe", "dense")
    edit_tensors(dense, **LAYOUTS[layout](folder))
    tensors = load_file(folder / "model.safetensors")
    moved = {k.replace("model.", "model.language_model."): v for k, v in tensors.items()}
    mtp = {k.replace("model.layers.1.", "mtp.layers.0."): v for k, v in tensors.items()}
    moved |= {k: v.clone() for k, v in mtp.items() if k.startswith("mtp.")}
    save_file(moved, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "qwen3_5_moe", "text_config": text}
    if not in_text_config:
        config["quantization_config"] = text.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert_like(reference_model(dense), Engine(folder, **SMALL), PROMPTS, 2)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_packed_rows_are_sorted_as_dense_ones_and_the_gates_stay_dense(originals, name):
    dense, packed = load(originals[name], False), load(originals[name], True, quantization="int8")
    for ours, whole in zip(packed.layers, dense.layers, strict=True):
        matrix = ours.mixer.qkv.weight
        expected = round_to_nearest(whole.mixer.qkv.weight[: matrix.shape[0]], matrix.packing)
        assert matrix.codes.equal(expected.codes) and matrix.scales.equal(expected.packed().scales)
    assert packed.layers[0].mixer.gates.weight.equal(dense.layers[0].mixer.qkv.weight[-8:])


@pytest.mark.parametrize(
    ("ignore", "packed"),
    [
        (MIXERS_AND_SHARED, {"experts_gate_up", "experts_down"}),
        (["re:.*experts.*", "re:.*in_proj_z"], {"out", "shared_gate_up", "shared_down"}),
    ],
)
def test_the_spec_knows_what_is_left_unquantized(copy_of, ignore, packed):
    folder, dense = copy_of("qwen3.5-moe"), copy_of("qwen3.5-moe", "dense")
    meant = packers.compressed_tensors(folder, ignore=ignore, num_bits=4, group_size=128)
    edit_tensors(dense, **meant)
    engine = Engine(folder, **SMALL)
    assert_like(reference_model(dense), engine, PROMPTS, 2)
    spec, linears = engine.runner.forward.decoder.spec, load(folder, True).layers[0].linears
    products = spec.products(spec.layers[0])  # from which the kernels are chosen
    assert {each.name for each in products if each.packing} == packed
    assert {name for name, each in linears.items() if isinstance(each.weight, Packed)} == packed
    assert "gates" not in linears  # beside a dense product, they need no launch of their own


def test_experts_that_differ_by_layer_get_kernels_of_each_kind(copy_of):
    folder = copy_of("qwen3.5-moe")
    packers.compressed_tensors(folder, ignore=[r"re:.*layers\.0\..*"], num_bits=4, group_size=128)
    spec = as_stored(read_spec(folder), Checkpoint(folder))
    assert [each[-1].packing for each in spec.distinct_experts.values()] == [None, spec.packing]


def test_gptq_rules_that_change_nothing_are_accepted(copy_of):
    rules = {"lm_head": {}, "-:.*attn.*": {}}
    config = {"quant_method": "gptq", "bits": 4, "dynamic": rules}
    edit_config(folder := copy_of("qwen3.5"), quantization_config=config)
    assert str(read_spec(folder).packing) == "int4-g128"


def test_activation_order_is_refused_by_the_config_or_else_by_the_tensors(copy_of):
    packers.autogptq(folder := copy_of("qwen3.5"), 4, act_order=True)
    with pytest.raises(StartupError, match="not supported for experts or hybrids"):
        read_spec(folder)
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(StartupError, match="activation order, which hybrids do not support"):
        load(folder, True)


def test_an_fp8_pools_scales_spare_the_gates(copy_of):
    folder = copy_of("qwen3.5")
    expected = Engine(folder, **SMALL).generate(PROMPTS, 1)[0].logits[0]
    edit_tensors(folder, **{"model.layers.1.self_attn.v_scale": torch.tensor(0.125)})
    (answer,) = Engine(folder, kv_cache_dtype="fp8", **SMALL).generate(PROMPTS, 1)
    assert 1e-4 < relative_error(answer.logits[0], expected) < 0.05


def test_ranks_must_divide_the_recurrent_heads(tmp_path):
    spec = read_spec(tiny_variant(tmp_path, "qwen3.5", linear_num_key_heads=3))
    with pytest.raises(StartupError, match=r"these do: 1$"):
        shard([spec], 0, 2)
