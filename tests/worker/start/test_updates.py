"""An update equals a fresh load, moves nothing, and overwrites nothing if it can be refused."""

import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.errors import Spoiled, StartupError
from headrace.wire.weights import FillWeights, Folder, SharedTensor, SharedTensors, Sleep, Wake
from headrace.worker.loading import experts
from headrace.worker.start import draft_heads
from tests import packers
from tests.checkpoints import (
    HYBRIDS,
    VARIANTS,
    edit_config,
    edit_tensors,
    tiny_checkpoint,
    tiny_variant,
)
from tests.heads import tiny_mtp
from tests.worker.engine import Engine, reference_model
from tests.worker.updating import Rank, bits, command, streamed, trained

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
NORM, HEAD = "model.norm.weight", "lm_head.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"


def assert_like_fresh(old, new, source=None, **settings):
    served, fresh = Rank(old, **settings), bits(Rank(new, **settings).weights)
    assert bits(served.weights) != fresh
    served.fill(source or Folder(str(new)))
    assert bits(served.weights) == fresh


def assert_refused(served, source, cause, at_check=True):
    before = bits(served.weights)
    for attempt in [served.updater.fill, served.updater.check][: 1 + at_check]:
        with pytest.raises(StartupError, match=cause) as refusal:
            attempt(source)
        assert not isinstance(refusal.value, Spoiled)
    assert bits(served.weights) == before


@pytest.mark.parametrize("name", VARIANTS | HYBRIDS)
def test_each_family_takes_a_folder_and_a_trainers_tensors(name, tmp_path):
    old = tiny_variant(tmp_path / "old", name)
    new = trained(old, tmp_path / "new")
    source = streamed(reference_model(new).state_dict(), tmp_path / "sent")
    assert_like_fresh(old, new)
    assert_like_fresh(old, new, source, rank=1, tensor_parallel=2)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_weights_are_rounded_and_sharded_as_they_come(tmp_path, quantization, rank):
    old = tiny_checkpoint(tmp_path / "old", "qwen2", "bfloat16", **WIDE)
    new = trained(old, tmp_path / "new")
    source = streamed(reference_model(new).named_parameters(), tmp_path / "sent")  # in float32
    assert_like_fresh(old, new, source, quantization=quantization, rank=rank, tensor_parallel=2)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("qwen3-moe", {}),
        ("qwen3-moe", {"quantization": "int8", "rank": 1, "tensor_parallel": 2}),
        ("gpt-oss", {"quantization": "fp8"}),
    ],
)
def test_tiled_experts_are_tiled_again(tmp_path, monkeypatch, name, settings):
    monkeypatch.setattr(experts, "_BATCH_ELEMENTS", 2 * 256 * 128)
    old = tiny_variant(tmp_path / "old", name, **WIDE, moe_intermediate_size=256)
    assert_like_fresh(old, trained(old, tmp_path / "new"), tiled=True, **settings)


def test_the_tiled_copy_of_a_shared_expert_is_renewed(tmp_path):
    old = tiny_variant(tmp_path / "old", "qwen3.5-moe", hidden_size=64, moe_intermediate_size=64)
    assert_like_fresh(old, trained(old, tmp_path / "new"), tiled=True)


def test_scales_are_folded_once_for_an_fp8_pool(tiny_folder, tmp_path):
    old, new = (
        trained(tiny_folder, tmp_path / "old"),
        shutil.copytree(tiny_folder, tmp_path / "new"),
    )
    for folder, scale in [(old, 4.0), (new, 0.25)]:
        edit_tensors(folder, **{"model.layers.0.self_attn.kv_scale": torch.tensor(scale)})
    assert_like_fresh(old, new, kv_cache_dtype="fp8")


@pytest.fixture
def pair(tmp_path):
    old = tiny_checkpoint(tmp_path / "old", **WIDE)
    return old, trained(old, tmp_path / "new")


def test_block_scales_are_refreshed_where_the_graphs_read_them(pair):
    for each in pair:
        packers.block_fp8(each)
    served, fresh = map(Rank, pair)
    ours, theirs = (each.weights.layers[0].mlp.down.weight for each in (served, fresh))
    captured = ours.block_scales
    assert not captured.equal(theirs.block_scales)
    served.fill(Folder(str(pair[1])))
    assert captured.equal(theirs.block_scales) and ours.block_scales is captured
    assert bits(served.weights) == bits(fresh.weights)


def test_a_quantized_checkpoint_takes_only_its_like(pair, tmp_path):
    old, new = pair
    dense, in_order = (shutil.copytree(new, tmp_path / name) for name in ("dense", "in_order"))
    for each in pair:
        packers.autogptq(each, 4, act_order=True)
    assert_like_fresh(old, new)
    packers.autogptq(in_order, 4)
    shutil.copy(old / "config.json", in_order)
    served = Rank(old)
    assert_refused(served, Folder(str(in_order)), "activation order", at_check=False)
    assert_refused(served, Folder(str(dense)), "holds another model: its stored is None")
    sent = streamed(load_file(dense / "model.safetensors"), tmp_path / "sent")
    assert_refused(served, sent, "stored as int4-g32")


def test_a_tied_head_may_come_or_not_but_cannot_be_untied(tmp_path):
    old = tiny_checkpoint(tmp_path / "old", tie_word_embeddings=True)
    new = trained(old, tmp_path / "new")
    model, path = reference_model(new), tmp_path / "sent"
    assert HEAD in model.state_dict() and HEAD not in dict(model.named_parameters())
    assert_like_fresh(old, new, streamed(model.state_dict(), path))
    assert_like_fresh(old, new, streamed(model.named_parameters(), path))
    untied = streamed(model.state_dict() | {HEAD: model.lm_head.weight + 1}, path)
    assert_refused(Rank(old), untied, "one tensor for both", at_check=False)

    edit_tensors(old, **{HEAD: torch.zeros_like(model.lm_head.weight)})
    served = Rank(old)
    served.fill(Folder(str(new)))
    assert served.weights.head.weight.equal(model.lm_head.weight.bfloat16())


@pytest.mark.parametrize(
    "change, cause",
    [
        ({DOWN: None}, f"the update has no tensor {DOWN}$"),
        ({NORM: None, f"module.{NORM}": torch.ones(64)}, "unknown ones, such as 'module.model"),
        ({DOWN: torch.ones(96, 64)}, rf"{DOWN} has shape \[96, 64\]"),
        ({DOWN: torch.ones(64, 96, dtype=torch.int8)}, f"{DOWN} is stored as I8"),
        ({DOWN.replace("1", "2"): torch.ones(64, 96)}, "layers.2.* has no place"),
        ({"score.weight": torch.ones(1, 64)}, "'score.weight' has no place"),
    ],
)
def test_wrong_tensors_overwrite_nothing(tiny_folder, tmp_path, change, cause):
    tensors = {
        name: each + 1 for name, each in load_file(tiny_folder / "model.safetensors").items()
    }
    tensors = {name: each for name, each in (tensors | change).items() if each is not None}
    assert_refused(Rank(tiny_folder), streamed(tensors, tmp_path / "sent"), cause)


def test_a_wrong_folder_overwrites_nothing(tiny_folder, tmp_path):
    served, new = Rank(tiny_folder), trained(tiny_folder, tmp_path / "new")
    assert_refused(served, Folder(str(tmp_path / "absent")), "config.json")
    edit_config(new, rope_parameters={"rope_theta": 5e5})
    assert_refused(served, Folder(str(new)), r"layers\[0\].mixer.rope.rope_theta is 500000")
    shutil.copy(tiny_folder / "config.json", new)
    os.truncate(new / "model.safetensors", 100_000)
    assert_refused(served, Folder(str(new)), "is damaged")
    (new / "adapter_config.json").touch()
    assert_refused(served, Folder(str(new)), "has an adapter")
    assert_refused(served, Folder("/" + "long" * 100), "name too long")


def test_a_weight_that_is_not_finite_spoils_until_the_next_update(tiny_folder, tmp_path):
    served, new = Rank(tiny_folder), trained(tiny_folder, tmp_path / "new")
    before = bits(served.weights)
    edit_tensors(new, **{NORM: torch.full([64], math.nan)})
    with pytest.raises(Spoiled, match=f"{NORM} is not finite"):
        served.fill(Folder(str(new)))
    served.fill(Folder(str(tiny_folder)))
    assert bits(served.weights) == before


def test_shared_tensors_are_judged_unopened_and_refused_on_the_cpu(tiny_folder):
    served, tensors = Rank(tiny_folder), load_file(tiny_folder / "model.safetensors")
    shared = [SharedTensor(name, "F32", (*each.shape,), b"", 0) for name, each in tensors.items()]
    served.updater.check(SharedTensors("", shared))
    assert_refused(served, SharedTensors("", shared), "runs on the CPU", at_check=False)
    assert_refused(served, SharedTensors("", [*shared, shared[0]]), "comes twice")
    for offset in (-4, 2):
        odd = SharedTensor(shared[0].name, "F32", shared[0].shape, b"", offset)
        assert_refused(served, SharedTensors("", [odd, *shared[1:]]), "impossible")


def test_an_engine_answers_as_a_fresh_one_beside_a_draft_model(tiny_folder, tmp_path):
    new, prompts = trained(tiny_folder, tmp_path / "new"), [[1, 2, 3], [4] * 20]
    settings = {"kv_blocks": 8, "max_running": 2, "max_batch_tokens": 32, "max_model_len": 64}
    engine = Engine(tiny_folder, admin=True, speculate=str(tiny_folder), **settings)
    before = engine.generate(prompts, 8)
    command(engine, FillWeights(Folder(str(new))))
    assert before != engine.generate(prompts, 8) == Engine(new, **settings).generate(prompts, 8)


@pytest.mark.parametrize("quantized", [False, True])
def test_an_mtp_head_is_updated_if_it_comes_and_follows_the_output_head(
    tmp_path, monkeypatch, quantized
):
    def head(engine):
        return engine.runner.forward.head.decoder.weights

    monkeypatch.setattr(draft_heads, "_small_vocabularies", lambda spec, _: (spec.vocab_size,))
    wide = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    old = tiny_variant(tmp_path / "old", "qwen3.5", linear_value_head_dim=16, **wide)
    new = trained(tiny_mtp(old), tmp_path / "new")
    for each in (old, new) if quantized else ():
        packers.autogptq(each, 4)
    settings = {"speculate": "mtp", "kv_blocks": 8, "max_running": 2, "max_batch_tokens": 32}
    engine, fresh = Engine(old, admin=True, **settings), Engine(new, **settings)
    tensors, before = load_file(new / "model.safetensors"), bits(head(engine))
    partial, headless = (shutil.copytree(new, tmp_path / name) for name in ("partial", "headless"))
    edit_tensors(partial, "mtp.norm.weight")
    edit_tensors(headless, *(name for name in tensors if name.startswith("mtp.")))

    with pytest.raises(StartupError, match=r"has no tensor mtp\.norm\.weight$"):
        command(engine, FillWeights(Folder(str(partial))))
    assert bits(head(engine)) == before
    layers = bits(head(engine).layers)
    for order in (Sleep(keep_weights=False), FillWeights(Folder(str(headless))), Wake()):
        command(engine, order)
    assert bits(head(engine).layers) == layers
    assert bits(head(engine).small_heads) == bits(head(fresh).small_heads)
    command(engine, FillWeights(Folder(str(new))))
    assert bits(head(engine)) == bits(head(fresh))
    assert engine.generate([[1, 2, 3]], 8) == fresh.generate([[1, 2, 3]], 8)
