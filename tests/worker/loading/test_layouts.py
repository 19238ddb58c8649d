"""A checkpoint that a format's own library packed gives the model that the library meant."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.errors import StartupError
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.loading.config import read_spec
from tests import packers
from tests.checkpoints import edit_config, edit_tensors, tiny_checkpoint
from tests.worker.engine import (
    Engine,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
STATIC_INT8 = {"num_bits": 8, "strategy": "tensor"}
DYNAMIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
compressed = partial(partial, packers.compressed_tensors)
gptq = partial(partial, packers.autogptq)
LAYOUTS = {
    "awq": partial(packers.autoawq, group=128),
    "gptq-2": gptq(bits=2),
    "gptq-3": gptq(bits=3, group=128),
    "gptq-4-act-order": gptq(bits=4, group=64, act_order=True),
    "gptq-4-short-last-group": gptq(bits=4, group=256),
    "gptq-4-v2": gptq(bits=4, v2=True),
    "gptq-8-whole-rows": gptq(bits=8, group=-1),
    "compressed-int4": compressed(num_bits=4, group_size=128),
    "compressed-int4-zeros": compressed(num_bits=4, group_size=32, symmetric=False),
    "compressed-int4-but-mlp": compressed(num_bits=4, group_size=128, ignore=["re:.*mlp.*"]),
    "compressed-w8a16": compressed(num_bits=8, strategy="channel"),
    "compressed-w8a8": compressed(activations=STATIC_INT8, num_bits=8, strategy="channel"),
    "compressed-fp8": compressed(activations=DYNAMIC_FP8, type="float", strategy="channel"),
    "compressed-fp8-tensor": compressed(activations=DYNAMIC_FP8, type="float", strategy="tensor"),
    "compressed-fp8-block": compressed(
        activations=DYNAMIC_FP8, type="float", strategy="block", block_structure=[128, 128]
    ),
    "qwen-fp8": packers.block_fp8,
}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("original"), "qwen2", **SHAPE)


@pytest.fixture
def folder(original, tmp_path):
    torch.manual_seed(0)
    return shutil.copytree(original, tmp_path / "quantized")


def assert_serves(folder, original, meant):
    model = reference_model(original)
    (prompt,) = random_prompts([20], 320)
    (answer,) = Engine(folder, keep_logits=True, kv_blocks=4).generate([prompt], 4)
    ours = torch.stack(answer.logits)
    assert relative_error(ours, reference_logits(model, prompt, answer.tokens)) > 1e-3
    assert not model.load_state_dict(meant, strict=False).unexpected_keys
    assert relative_error(ours, reference_logits(model, prompt, answer.tokens)) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(folder, original, layout):
    assert_serves(folder, original, LAYOUTS[layout](folder))


@pytest.mark.parametrize("layout", ["awq", "gptq-3", "compressed-int4", "qwen-fp8"])
def test_phi3s_merged_tensors(tmp_path, layout):
    original = tiny_checkpoint(tmp_path / "original", "phi3", **SHAPE)
    folder = shutil.copytree(original, tmp_path / "quantized")
    assert_serves(folder, original, LAYOUTS[layout](folder))


def test_a_gptq_checkpoint_as_old_versions_saved_it(folder, original):
    meant = packers.autogptq(folder, 4)
    edit_config(folder, "quantization_config")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', "utf-8-sig")
    edit_tensors(folder, f"{DOWN}.g_idx", **{f"{DOWN}.bias": torch.zeros(256)})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_serves(folder, original, meant)


def test_an_awq_config_under_its_old_names(folder):
    packers.autoawq(folder)
    new = read_spec(folder)
    edit_config(folder, quantization_config=None)
    old = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(old))
    assert read_spec(folder) == new


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(folder):
    packers.autogptq(folder, 4, v2=True)
    tensors = load_file(folder / "model.safetensors")
    zeros = {name: each & ~0xF0 for name, each in tensors.items() if name.endswith("qzeros")}
    edit_tensors(folder, **zeros)
    from_v2 = Engine(folder, kv_blocks=1).runner.forward.decoder.weights.layers[0].mlp.down.weight
    edit_tensors(folder, **{name: each - 0x11111111 for name, each in zeros.items()})
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert torch.equal(
        Engine(folder, kv_blocks=1).runner.forward.decoder.weights.layers[0].mlp.down.weight,
        from_v2,
    )


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("scales", lambda scales: scales / 0, "is not finite"),
        ("qweight", lambda words: words[:-1], r"has shape \[47, 256\]"),
        ("qzeros", lambda words: words.float(), "is stored as F32, not I32"),
        ("g_idx", lambda groups: groups + 1, "does not give each group its size"),
        ("bias", lambda _: torch.ones(256), "has no place"),
    ],
)
def test_a_damaged_tensor_is_refused_with_its_file(folder, kind, damage, cause):
    packers.autogptq(folder, 4)
    name = f"{DOWN}.{kind}"
    edit_tensors(folder, **{name: damage(load_file(folder / "model.safetensors").get(name))})
    with pytest.raises(StartupError, match=rf"model\.safetensors: {name} {cause}"):
        Engine(folder)


def test_a_device_that_keeps_weights_packed_refuses_to_merge_two_orders(folder, monkeypatch):
    packers.autogptq(folder, 4, act_order=True)
    edit_tensors(folder, "model.layers.0.mlp.up_proj.g_idx")
    monkeypatch.setattr(CpuDevice, "keeps_packed", True)
    with pytest.raises(StartupError, match=r"up_proj and .* have different activation orders"):
        Engine(folder)


def scheme(**weights):
    groups = {"group_0": {"weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "these are: awq, gptq, compressed-tensors, fp8"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "'gemv' .* these are: gemm"),
        ({"quant_method": "awq"}, "missing required field `bits`"),
        ({"quant_method": "gptq", "bits": 5}, "these are: 2, 3, 4, 8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "multiples of 32"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "gptq", "bits": 4, "meta": {"headrace_format": 2}}, "headrace_format 2"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "bits": 4, "adapter": {"rank": 8}}, "adapter"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        (scheme(num_bits=4) | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (scheme(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (scheme(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (scheme(num_bits=6), "num_bits 6"),
        (["awq"], "Expected `object`"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(folder, config, cause):
    edit_config(folder, quantization_config=config)
    with pytest.raises(StartupError, match=rf"config\.json: quantization_config: .*{cause}"):
        read_spec(folder)


def test_the_flag_must_agree_with_a_quantized_checkpoint(folder):
    packers.block_fp8(folder)
    assert Engine(folder, quantization="fp8", kv_blocks=1).capacity.quantization == "fp8-g128"
    with pytest.raises(StartupError, match="--quantization int8: the checkpoint is already fp8"):
        Engine(folder, quantization="int8")
