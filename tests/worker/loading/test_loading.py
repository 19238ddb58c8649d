"""A checkpoint loads exactly, or is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.errors import StartupError
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.loading.checkpoint import Checkpoint, Reader
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import Filler
from tests.checkpoints import edit_config, edit_tensors, tiny_checkpoint
from tests.worker.engine import Engine


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def answer(folder):
    return Engine(folder, kv_blocks=4).generate([[1, 2, 3]], 8)[0].tokens


def test_shards_load_alike_and_a_cut_or_missing_one_is_named(tiny_folder, tmp_path):
    folder = tiny_checkpoint(tmp_path, shard_size="100KB")
    assert answer(folder) == answer(tiny_folder)
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(StartupError, match=f"{shard.name} is damaged"):
        Engine(folder)
    shard.unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        Engine(folder)


def test_old_and_new_key_names_and_editors_habits_read_alike(folder):
    edit_config(folder, dtype="float16", rope_parameters={"rope_theta": 5e5})
    new = read_spec(folder)
    assert (new.dtype, new.attention_kinds[0].rope.rope_theta) == ("float16", 5e5)
    old_names = {"torch_dtype": "float16", "rope_theta": 500000, "rope_scaling": None}
    edit_config(folder, "dtype", "rope_parameters", **old_names)
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_spec(folder) == new


def test_mistral_has_a_window_unless_its_config_says_null(folder):
    edit_config(folder, "sliding_window", "layer_types", model_type="mistral")
    assert read_spec(folder).attention_kinds[0].window == 4096
    edit_config(folder, sliding_window=None)
    assert read_spec(folder).attention_kinds[0].window is None
    edit_config(folder, sliding_window=64, model_type="qwen2")  # where use_sliding_window decides
    assert read_spec(folder).attention_kinds[0].window is None


def test_a_tied_head_loads_with_and_without_its_tensor(folder):
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, **{"lm_head.weight": embedding})
    untied = answer(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert answer(folder) == untied
    edit_tensors(folder, "lm_head.weight")
    assert answer(folder) == untied
    edit_config(folder, tie_word_embeddings=False)
    with pytest.raises(StartupError, match=r"no tensor lm_head\.weight"):
        Engine(folder)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope needs 8 numbers each"),
        ({"model_type": "other", "auto_map": {"AutoModel": "code.Model"}}, "these are: .*llama"),
        ({"rope_parameters": {"type": "yarn", "long_factor": [1.0]}}, "longrope needs 8"),
        ({"rope_parameters": {"long_factor": [0] * 8}}, r"> 0.*long_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "with 'sliding_attention'"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor = 0.75 is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 97}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 1}, "model.layers.1.* has no place"),
        ({"quantization_config": {"quant_method": "other"}}, "quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changed, cause):
    edit_config(folder, **changed)
    with pytest.raises(StartupError, match=cause):
        Engine(folder)


def test_integer_tensors_and_pickles_are_refused(folder):
    edit_tensors(folder, **{"model.norm.weight": torch.ones(64, dtype=torch.int8)})
    with pytest.raises(StartupError, match="stored as I8"):
        Engine(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="pickled weights are never loaded"):
        Engine(folder)


def test_what_is_too_large_for_the_device_is_refused(folder, monkeypatch):
    with pytest.raises(StartupError, match=r"--kv-blocks 16000000: only \d+ fit"):
        monkeypatch.setattr(CpuDevice, "spare_bytes", lambda _: 1 << 30)
        Engine(folder, kv_blocks=16_000_000)
    edit_config(folder, intermediate_size=8_000_000)
    with pytest.raises(StartupError, match=r"the weights take 11\.4 GiB, but cpu has 1\.0 GiB"):
        Engine(folder)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_weight_that_is_not_finite_is_refused_by_name(folder, value, quantization):
    name = "model.layers.1.mlp.up_proj.weight"
    tensor = load_file(folder / "model.safetensors")[name]
    tensor[70, 3] = value
    edit_tensors(folder, **{name: tensor})
    with pytest.raises(StartupError, match=f"{name} is not finite"):
        Engine(folder, quantization=quantization)


def test_a_spare_head_is_a_warning_and_a_stranger_in_the_decoder_an_error(folder, caplog):
    expected = answer(folder)
    edit_tensors(folder, **{"v_head.summary.weight": torch.ones(1, 64)})
    assert answer(folder) == expected and "v_head.summary.weight" in caplog.text
    for name in ("lm_head.bias", "model.layers.0.mlp.up_proj.lora_A.weight"):
        edit_tensors(folder, **{name: torch.ones(320)})
        with pytest.raises(StartupError, match=f"{name} has no place"):
            Engine(folder)
        edit_tensors(folder, name)


def test_rope_scaling_beside_rope_parameters_keeps_theta_unless_they_clash(folder):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_config(
        folder, rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=yarn
    )
    rope = read_spec(folder).attention_kinds[0].rope
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4, 1e6)
    edit_config(folder, rope_parameters={"rope_type": "linear", "factor": 4.0})
    with pytest.raises(
        StartupError, match="rope_parameters and rope_scaling disagree on rope_type"
    ):
        read_spec(folder)


def test_a_linearly_stretched_context_is_served_on_request(folder):
    edit_config(folder, max_position_embeddings=64, rope_scaling={"type": "linear", "factor": 4.0})
    assert Engine(folder).capacity.max_model_len == 64
    assert Engine(folder, max_model_len=256).capacity.max_model_len == 256
    with pytest.raises(StartupError, match="context of 256"):
        Engine(folder, max_model_len=257)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_filling_again_changes_the_weights_in_place(tiny_folder, folder, quantization):
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, **{name: each.flip(0) for name, each in tensors.items()})
    engine = Engine(tiny_folder, kv_blocks=4, quantization=quantization)
    before, forward = engine.generate([[1, 2, 3]], 8), engine.runner.forward
    Filler(Reader(Checkpoint(folder), forward.device), forward.decoder.spec).fill(
        forward.decoder.weights
    )
    expected = Engine(folder, kv_blocks=4, quantization=quantization).generate([[1, 2, 3]], 8)
    assert before != engine.generate([[1, 2, 3]], 8) == expected


def test_qwens_windows_start_at_max_window_layers_unless_the_layers_are_listed(folder):
    def windows():
        return [layer.mixer.window for layer in read_spec(folder).layers]

    edit_config(
        folder, "layer_types", use_sliding_window=True, sliding_window=9, max_window_layers=1
    )
    assert windows() == [None, 9]
    edit_config(folder, layer_types=["full_attention"] * 2)
    assert windows() == [None, None]
    edit_config(folder, layer_types=["sliding_attention"])
    with pytest.raises(StartupError, match="one type for each layer"):
        windows()
    edit_config(folder, layer_types=["linear_attention"] * 2)
    with pytest.raises(StartupError, match=r"'linear_attention'.*layer_types"):
        windows()
