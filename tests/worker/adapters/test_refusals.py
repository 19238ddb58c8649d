import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.wire.adapters import Adapter, FillAdapter
from headrace.wire.errors import StartupError
from headrace.wire.weights import CheckWeights, Folder
from tests.adapters import peft_adapter
from tests.bench.adapters import random_adapter
from tests.checkpoints import edit_tensors, tiny_checkpoint
from tests.worker.engine import Engine

TENSORS = "adapter_model.safetensors"
LAST = "base_model.model.model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def good(tiny_folder, tmp_path_factory):
    return random_adapter(tiny_folder, tmp_path_factory.mktemp("good"), rank=4, size=1)


@pytest.fixture(scope="module")
def refuses(tiny_folder, good):
    """Also checks that the slot still has its adapter."""
    engine = Engine(tiny_folder, lora=(f"a={good}",), max_lora_rank=8, keep_logits=True)

    def logits():
        return engine.generate([[1, 2, 3]], 1, adapters=[Adapter(0, 1)])[0].logits[0]

    def check(folder, cause, before=logits()):  # noqa: B008
        with pytest.raises(StartupError, match=cause):
            engine.runner.handlers[FillAdapter](FillAdapter(0, str(folder)))
        assert torch.equal(logits(), before)

    return check


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return random_adapter(tiny_folder, tmp_path / "lora", rank=4, seed=1)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.* the embeddings"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.* the head"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"rank_pattern": {"up_proj": 9}}, "up_proj has rank 9, .* --max-lora-rank 8"),
    ],
)
def test_what_peft_can_save(refuses, tiny_folder, tmp_path, config, cause):
    peft_adapter(tiny_folder, tmp_path, **config)
    refuses(tmp_path, cause)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_something_new": True}, "use_something_new"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"r": 0}, r"bad rank.*\$\.r"),
        ({"r": 2}, "rank 2 imply"),
        ({"lora_alpha": float("nan")}, "not finite"),
        ({"rank_pattern": {"x{99999999999}": 1}}, "cannot be read"),
        ({"alpha_pattern": {"(": 1}}, "bad rank, alpha or pattern"),
    ],
)
def test_a_bad_config(refuses, folder, fields, cause):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    refuses(folder, cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{LAST}.lora_B.weight", None, "down_proj has no lora_B"),
        (f"{LAST}.lora_B.weight", torch.full((64, 4), torch.inf), "down_proj is not finite"),
        (f"{LAST}.lora_B.weight", torch.ones(64, 4, dtype=torch.int8), "stored as I8"),
        (f"{LAST}.lora_A.weight", torch.ones(4, 128), r"\[4, 128\].* another base model"),
        (f"{LAST}.base_layer.bias", torch.ones(64), "is a bias"),
        (f"{LAST.replace('1', '2')}.lora_A.weight", torch.ones(4, 96), "layers.2.* no LoRA factor"),
        (f"{LAST.replace('mlp', 'mlp.experts.0')}.lora_A.weight", torch.ones(4, 96), "experts or"),
    ],
)
def test_a_bad_tensor(refuses, folder, name, tensor, cause):
    tensors = load_file(folder / TENSORS) | {name: tensor}
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / TENSORS)
    refuses(folder, cause)


def test_bad_files(refuses, folder, tiny_folder):
    (folder / TENSORS).write_bytes((folder / TENSORS).read_bytes()[:-9])
    refuses(folder, "damaged")
    shutil.move(folder / TENSORS, folder / "adapter_model.bin")
    refuses(folder, "pickle")
    refuses(folder / "gone", "not a folder")
    refuses(folder / ("x" * 300), "cannot be read|not a folder")
    refuses("~no-such-user/lora", "cannot be read")
    refuses(tiny_folder, "no adapter_config.json, so")
    refuses(folder.parent, f"no adapter_config.json, but {folder} has")


def test_settings_that_adapters_do_not_go_with(tiny_folder, tmp_path):
    with pytest.raises(StartupError, match="--deterministic does not work with --lora"):
        Engine(tiny_folder, max_loras=1, deterministic=True)
    scaled = tiny_checkpoint(tmp_path)
    edit_tensors(scaled, **{"model.layers.0.self_attn.k_scale": torch.tensor(2.0)})
    with pytest.raises(StartupError, match="KV scales"):
        Engine(scaled, max_loras=1, kv_cache_dtype="fp8")
    engine = Engine(tiny_folder, max_loras=1, kv_cache_dtype="fp8", admin=True, kv_blocks=4)
    with pytest.raises(StartupError, match="KV scales"):
        engine.runner.handlers[CheckWeights](CheckWeights(Folder(str(scaled))))
