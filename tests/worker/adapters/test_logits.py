"""Adapters against PEFT, in batches that mix them."""

import os
import shutil
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.wire.adapters import Adapter, FillAdapter
from headrace.wire.plan import Pooling, Sampling
from headrace.worker.backends.adapted import AdaptedOps
from headrace.worker.loading.adapters import Adapters
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.model.adapters import Routes
from tests import packers
from tests.adapters import peft_adapter
from tests.bench.adapters import random_adapter
from tests.checkpoints import HYBRIDS, VARIANTS, tiny_checkpoint, tiny_variant
from tests.worker.engine import (
    Engine,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)
from tests.worker.ranks import TwoRanks
from tests.worker.updating import Rank

large = pytest.mark.skipif(not os.environ.get("HEADRACE_TEST_LARGE"), reason="it takes long")

TENSORS = "adapter_model.safetensors"
KINDS = {
    "all": {"r": 20, "lora_alpha": 40},
    "some": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}
    | {"use_rslora": True, "lora_alpha": 16, "dtype": torch.bfloat16},
    "patterns": {"rank_pattern": {"k_proj": 17, r"0\.mlp\.(up|down)_proj": 2, "proj": 9}}
    | {"alpha_pattern": {"^model.layers.1.self_attn.o_proj": 30}, "dtype": torch.float16},
}
MIXED = [Adapter(0, 1), None, Adapter(1, 2), Adapter(2, 3), Adapter(0, 1)]
SMALL = {"max_running": 8, "max_batch_tokens": 32, "kv_blocks": 64, "block_size": 8}


def assert_logits_of(models, prompts, answers, tolerance=1e-5):
    for model, prompt, answer in zip(models, prompts, answers, strict=True):
        expected = reference_logits(model, prompt, answer.tokens)
        assert (
            relative_error(torch.stack([*map(torch.as_tensor, answer.logits)]), expected)
            < tolerance
        )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def models(tiny_folder, home):
    """PEFT's model for each of MIXED."""
    own = [peft_adapter(tiny_folder, home / name, **kind) for name, kind in KINDS.items()]
    return [own[each.slot] if each else reference_model(tiny_folder) for each in MIXED]


@pytest.fixture(scope="module")
def settings(home, models):
    return SMALL | {"lora": tuple(f"{name}={home / name}" for name in KINDS), "keep_logits": True}


@pytest.fixture(scope="module")
def warm(tiny_folder, settings):
    """As on a GPU, each of its graphs repeats what was captured: with adapters, or without."""
    engine = Engine(tiny_folder, speculate="ngram", max_loras=4, kv_offload_gib=0.001, **settings)
    forward = engine.runner.forward
    ops = forward.routing.ops

    def capture(launch):
        def replay(captured=ops.active):
            with patch.object(ops, "active", captured):
                launch()

        launch()
        return replay

    with patch.object(forward.device, "capture", capture):
        forward.capture_all()
        engine.runner.speculator.capture_all()
    return engine


@pytest.fixture
def engine(warm):
    warm.forget(draft_costs=None)
    return warm


def test_one_prompt_in_chunks_and_then_from_each_adapters_own_cache(engine, models):
    prompts = random_prompts([70], 256) * len(MIXED)
    first, again = (engine.generate(prompts, 4, adapters=MIXED, every=1) for _ in range(2))
    assert [each.cached_tokens for each in first] == [0, 0, 0, 0, 64]
    assert [each.cached_tokens for each in again] == [64] * 5
    assert_logits_of(models * 2, prompts * 2, first + again)
    base = first[1].logits[0]
    assert all(relative_error(first[at].logits[0], base) > 0.02 for at in (0, 2, 3))


def test_preempted_and_restored_from_the_host(engine, models):
    engine.forget(kv_blocks=9, draft_costs=None)
    prompts = random_prompts([14, 9, 17, 11, 8], 256)
    answers = engine.generate(prompts, 20, adapters=MIXED)
    load = engine.scheduler.load()
    assert load.preemptions and load.restored_bytes
    assert_logits_of(models, prompts, answers)


def test_with_ngram_drafts(engine, models):
    engine.forget()
    prompts = [each * 4 for each in random_prompts([3, 4, 5], 256)]
    few_tokens = Sampling(logit_bias=((5, 100.0), (6, 100.0)))  # so that the answers repeat
    answers = engine.generate(prompts, 24, few_tokens, adapters=MIXED[:3])
    load = engine.scheduler.load()
    assert 0 < load.accepted_tokens < load.draft_tokens
    assert_logits_of(models[:3], prompts, answers)


def test_scores_and_embeddings(engine, models):
    (prompt,) = random_prompts([45], 256)
    asked = [Sampling(prompt_logprobs=True), Sampling(pooling=Pooling.MEAN)]
    scored, embedded = engine.generate([prompt] * 2, 1, asked, adapters=[MIXED[0]] * 2)
    expected = models[0](torch.tensor([prompt]), output_hidden_states=True)
    logprobs = expected.logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert scored.prompt_logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
    assert relative_error(embedded.embedding, expected.hidden_states[-1][0].mean(0)) < 1e-5


def test_a_slot_keeps_nothing_of_its_last_adapter(engine, models, home):
    prompts = random_prompts([30], 256)
    for version, (name, model) in enumerate([("all", models[0]), ("some", models[2])], start=10):
        engine.runner.handlers[FillAdapter](FillAdapter(3, str(home / name)))
        answers = engine.generate(prompts, 2, adapters=[Adapter(3, version)])
        assert not answers[0].cached_tokens
        assert_logits_of([model], prompts, answers)


def test_one_that_was_trained_on_a_compiled_model(engine, models, home, tmp_path):
    tensors = load_file(home / "all" / TENSORS)
    compiled = {
        name.replace(".model.", ".model._orig_mod.", 1): each for name, each in tensors.items()
    }
    save_file(compiled, shutil.copytree(home / "all", tmp_path / "lora") / TENSORS)
    engine.runner.handlers[FillAdapter](FillAdapter(3, str(tmp_path / "lora")))
    prompts = random_prompts([9], 256)
    assert_logits_of(models[:1], prompts, engine.generate(prompts, 1, adapters=[Adapter(3, 9)]))


def test_a_load_does_not_read_the_activation_order_of_sleeping_weights(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", num_hidden_layers=1)
    folder = random_adapter(base, tmp_path / "lora")
    packers.autogptq(base, 4, act_order=True)
    rank = Rank(base)
    adapters = Adapters(read_spec(base), rank.weights, rank.device, 1, 16)
    order = (down := rank.weights.layers[0].mlp.down).order.clone()
    rank.updater.sleeper.sleep(keep_weights=True)
    adapters.fill(0, folder)
    a = load_file(folder / TENSORS)["base_model.model.model.layers.0.mlp.down_proj.lora_A.weight"]
    assert torch.equal(adapters.stacks[id(down)].a[0, 0, 0], a[:, order])


def family_with_adapter(folder, name):
    base = tiny_variant(folder / "base", name)
    has_experts = any("expert" in field for field in (VARIANTS | HYBRIDS)[name][1])
    targets = r".*(attn\.\w*proj\w*|mlp\.(gate|up|down)_proj)" if has_experts else "all-linear"
    targets = r".*attn\.\w*proj\w*" if has_experts and name != "gemma4-moe" else targets
    model = peft_adapter(base, folder / "lora", target_modules=targets)
    return base, model, SMALL | {"lora": (f"a={folder / 'lora'}",), "keep_logits": True}


_QUICK = ("phi4-mini", "qwen3.5", "granitemoe")


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[large] * (each not in _QUICK)) for each in VARIANTS | HYBRIDS],
)
def test_other_families(tmp_path, name):
    base, model, settings = family_with_adapter(tmp_path, name)
    prompts = random_prompts([37, 9], 256)
    answers = Engine(base, **settings).generate(prompts, 3, adapters=MIXED[:2])
    assert_logits_of([model, reference_model(base)], prompts, answers, 1e-4)


def test_an_adapter_of_a_multimodal_wrapper(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = AutoConfig.from_pretrained(tiny_variant(tmp_path / "text", "gemma3")).to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(base := tmp_path / "base")
    load = AutoModelForImageTextToText.from_pretrained
    model = peft_adapter(base, tmp_path / "lora", model=load, target_modules=["q_proj", "up_proj"])
    assert any("vision_tower" in name and "lora" in name for name in model.state_dict())
    engine = Engine(base, lora=(f"a={tmp_path / 'lora'}",), keep_logits=True, **SMALL)
    prompts = random_prompts([12], 256)
    assert_logits_of([model], prompts, engine.generate(prompts, 2, adapters=MIXED[:1]))


def test_over_quantized_weights(tiny_folder, settings, models):
    engine = Engine(tiny_folder, quantization="int8", **settings)
    model = deepcopy(models[0])
    layers = zip(
        engine.runner.forward.decoder.weights.layers, model.model.model.layers, strict=True
    )
    for ours, theirs in layers:
        attention, mlp = theirs.self_attn, theirs.mlp
        modules = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        modules += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        rounded = torch.cat([each.dense.flatten() for each in ours.linears.values()])
        torch.nn.utils.vector_to_parameters(rounded, [each.base_layer.weight for each in modules])
    prompts = random_prompts([20], 256)
    answers = engine.generate(prompts, 3, adapters=MIXED[:1])
    assert_logits_of([model], prompts, answers)


@large
@pytest.mark.hopper
@torch.no_grad()
def test_the_gpus_kernels_over_weights_in_activation_order(tmp_path, device, monkeypatch):
    """Only a GPU keeps them so. The layer's products run on the emulator, or on the card."""
    from headrace.worker.backends.cuda.lora import CudaLora, lora_matvecs
    from headrace.worker.backends.cuda.ops import CudaOps

    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
    base = tiny_checkpoint(tmp_path / "base", "qwen2", **shape)
    model = peft_adapter(base, tmp_path / "lora", lora_alpha=64)
    theirs = model.model.model.layers[0]
    for name, weight in packers.autogptq(base, bits=4, group=64, act_order=True).items():
        model.model.get_parameter(name.replace("proj.", "proj.base_layer.")).copy_(weight)
    monkeypatch.setattr(device, "keeps_packed", True)
    spec = read_spec(base)
    weights = load_weights(Checkpoint(base), spec, device, torch.bfloat16)
    adapters, routes = Adapters(spec, weights, device, 1, 16), Routes(device, 1, 20)
    adapters.fill(0, tmp_path / "lora")
    mlp = weights.layers[0].mlp
    assert mlp.gate_up.order is not None and mlp.down.order is not None
    matvecs = lora_matvecs(
        [adapters.stacks[id(each)].product for each in (mlp.gate_up, mlp.down)], 18
    )
    ops = AdaptedOps(own := CudaOps([]), CudaLora(own, routes, matvecs), adapters.stacks)
    ops.active = True
    for tokens in (3, 20):
        routes.stage(np.zeros(tokens, np.int32))
        x = torch.randn(tokens, 128, device=device.torch).bfloat16()
        ops.mlp_add(x, mlp, out := torch.zeros_like(x))
        normed = theirs.post_attention_layernorm(x.float().cpu())
        assert relative_error(out.cpu(), theirs.mlp(normed)) < 0.015
        with model.disable_adapter():
            assert relative_error(out.cpu(), theirs.mlp(normed)) > 0.3


@large
def test_on_two_ranks(tiny_folder, settings, models, tmp_path):
    prompts = random_prompts([40, 9, 21, 5, 33], 256)
    one_kv_head = tiny_checkpoint(tmp_path / "base", num_key_value_heads=1)
    model = peft_adapter(one_kv_head, tmp_path / "lora")
    cases = [(one_kv_head, model, settings | {"lora": (f"a={tmp_path / 'lora'}",)})]
    cases += [family_with_adapter(tmp_path / each, each) for each in (*_QUICK, "qwen3-next")]
    with TwoRanks() as ranks:
        for answers, *_ in ranks.generate(tiny_folder, prompts, 3, None, 2, 0, MIXED, **settings):
            assert_logits_of(models, prompts, answers)
        for base, model, own in cases:
            (answers, *_), _ = ranks.generate(base, prompts[:1], 3, None, 2, 0, MIXED[:1], **own)
            assert_logits_of([model], prompts[:1], answers, 1e-4)
