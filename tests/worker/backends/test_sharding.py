"""Two ranks hold half of the model each, and give what one rank gives."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import distributed

from headrace.wire.errors import StartupError
from headrace.wire.plan import Sampling
from headrace.worker.backends.parallel.group import claim_gpu
from headrace.worker.backends.parallel.ops import ParallelOps
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.loading.sharding import shard
from headrace.worker.model.specs import MlpSpec
from headrace.worker.model.weights import Linear
from tests.checkpoints import HYBRIDS, VARIANTS, tiny_checkpoint, tiny_variant
from tests.worker.engine import Engine, random_prompts, reference_logits, reference_model
from tests.worker.loading import test_hybrids
from tests.worker.loading.test_layouts import LAYOUTS
from tests.worker.ranks import TwoRanks

pytestmark = pytest.mark.slow

# Halves are whole blocks of 128.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}
REPEATING = Sampling(presence_penalty=-0.5, logprobs=1, prompt_logprobs=True)


@pytest.fixture(scope="module")
def ranks():
    with TwoRanks() as pool:
        yield pool


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), "qwen2", **WIDE)


def assert_like_one_rank(ranks, folder, arguments, copied=0, **settings):
    """`copied` is the share of a step's bytes that both ranks may hold."""
    quantization = settings.get("quantization")
    alone = Engine(folder, keep_logits=True, kv_blocks=32, quantization=quantization)
    expected = alone.generate(*arguments)
    outcomes = ranks.generate(folder, *arguments, keep_logits=True, **settings)
    for answers, _, held in outcomes:
        assert 1 <= 2 * held / alone.runner.forward.decoder.weights.step_bytes() <= 1 + copied
        for ours, theirs in zip(answers, expected, strict=True):
            assert ours.tokens == theirs.tokens
            assert np.allclose(ours.logits, torch.stack(theirs.logits), atol=2e-4)
            assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=2e-4)
    return outcomes[0][1]


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "qwen2", "qwen3"])
def test_each_family_with_preemption_and_speculation(ranks, tmp_path, family):
    options = {
        "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        "mistral": {"sliding_window": 21},
        "qwen2": {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    }
    folder = tiny_checkpoint(tmp_path, family, **options.get(family, {}))
    samplings = [REPEATING, Sampling(), Sampling(0.8, seed=1, top_k=9)]
    arguments = random_prompts([20, 30, 5], 320), 40, samplings
    load = assert_like_one_rank(
        ranks, folder, arguments, kv_blocks=8, max_running=4, speculate="ngram"
    )
    assert load.preemptions > 0 and load.accepted_tokens > 0


@pytest.mark.parametrize("variant", VARIANTS | HYBRIDS)
def test_experts_sinks_post_norms_and_copied_kv_heads(ranks, tmp_path, variant):
    folder, arguments = tiny_variant(tmp_path, variant), (random_prompts([30, 5], 320), 4)
    assert_like_one_rank(ranks, folder, arguments, copied=0.05, kv_blocks=8, max_running=2)


def test_ranks_time_their_steps_together(ranks, tmp_path):
    """Each has its own scheduler here, so costs that differed could give plans that do not pair."""
    folder, prompts = tiny_variant(tmp_path, "qwen3.5"), random_prompts([5, 200], 320)
    arguments = prompts, 8, None, 2, 1
    assert_like_one_rank(ranks, folder, arguments, copied=0.05, max_running=2, max_step_ms=0.001)


def test_a_hybrid_over_2000_tokens_with_a_hit_preemption_and_drafts(ranks, tmp_path):
    folder = tiny_variant(tmp_path, "qwen3-next", max_position_embeddings=2100)
    long, short = random_prompts([2000, 30], 320)
    prompts, sampling = [short, long, long[:1995] + short], Sampling(presence_penalty=-5)
    settings = {"kv_blocks": 130, "max_running": 2, "max_batch_tokens": 512, "speculate": "ngram"}
    outcomes = ranks.generate(folder, prompts, 40, sampling, keep_logits=True, **settings)
    (first, load, _), (second, _, _) = outcomes
    assert load.preemptions > 0 and load.accepted_tokens > 0 and first[2].cached_tokens == 1984
    model = reference_model(folder)
    for prompt, one, other in zip(prompts, first, second, strict=True):
        expected = reference_logits(model, prompt, one.tokens)
        assert all(np.allclose(each.logits, expected, atol=2e-4) for each in (one, other))


def test_ranks_that_outnumber_the_kv_heads_get_the_head_of_their_queries(tmp_path):
    shape = {"num_attention_heads": 8, "num_local_experts": 8, "num_hidden_layers": 1}
    spec = read_spec(folder := tiny_variant(tmp_path, "gpt-oss", **shape))
    whole, *quarters = (
        load_weights(Checkpoint(folder), each, CpuDevice(), torch.float32).layers[0].mixer.qkv
        for each in [spec, *(shard([spec], rank, 4)[0] for rank in range(4))]
    )
    for rank, own in enumerate(quarters):
        heads = [2 * rank, 2 * rank + 1, 8 + rank // 2, 10 + rank // 2]
        assert own.weight.equal(whole.weight.view(12, 16, -1)[heads].flatten(0, 1))
        assert own.bias.equal(whole.bias.view(12, 16)[heads].flatten())
    with pytest.raises(StartupError, match=r"these do: 1, 2, 4, 8$"):
        shard([spec], 0, 3)


def add_to_a_massive_residual(rank, meeting):
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    ops, one = ParallelOps(PlainOps()), torch.ones(1, 1, dtype=torch.bfloat16)
    ops.linear_add(one, Linear(one * 40), massive := one * 16384)
    distributed.destroy_process_group()
    return massive.item()


def test_updates_are_summed_before_they_meet_the_residual(ranks, tmp_path):
    """At 16,384 a step of BF16 is 128, so each rank's 40 alone would be rounded away."""
    results = ranks.map(add_to_a_massive_residual, [0, 1], [tmp_path / "meeting"] * 2)
    assert list(results) == [16384 + 128] * 2


def test_a_draft_model_is_sharded_too(ranks, tmp_path):
    folder = tiny_checkpoint(tmp_path / "served", num_hidden_layers=8)
    draft = tiny_checkpoint(tmp_path / "draft", num_hidden_layers=1)
    arguments = random_prompts([20], 320), 30, Sampling(50.0)  # the shared noise decides
    load = assert_like_one_rank(ranks, folder, arguments, kv_blocks=8, speculate=str(draft))
    assert load.accepted_tokens > 10


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_quantized_layout(ranks, wide, tmp_path, layout):
    LAYOUTS[layout](folder := shutil.copytree(wide, tmp_path / "quantized"))
    assert_like_one_rank(ranks, folder, (random_prompts([9], 320), 3), kv_blocks=2, max_running=1)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("qwen3.5", "awq"), ("qwen3.5-moe", "qwen-fp8"), ("qwen3-next", "compressed-fp8-block")],
)
def test_quantized_hybrids(ranks, tmp_path, variant, layout):
    LAYOUTS[layout](folder := tiny_variant(tmp_path, variant, **test_hybrids.WIDE))
    arguments = random_prompts([9], 320), 3
    assert_like_one_rank(ranks, folder, arguments, copied=0.01, kv_blocks=2, max_running=1)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantizing_on_load(ranks, wide, quantization):
    arguments = random_prompts([9], 320), 3
    assert_like_one_rank(ranks, wide, arguments, kv_blocks=2, quantization=quantization)


@pytest.mark.parametrize("layout", ["awq", "gptq-4-act-order", "qwen-fp8"])
def test_packed_halves_are_halves_of_the_packed_whole(wide, tmp_path, layout):
    LAYOUTS[layout](folder := shutil.copytree(wide, tmp_path / "quantized"))
    spec, device = read_spec(folder), CpuDevice()
    device.keeps_packed = True
    whole, *halves = (
        load_weights(Checkpoint(folder), each, device, torch.bfloat16).layers[0].mlp.down.weight
        for each in [spec, *shard([spec], 0, 2), *shard([spec], 1, 2)]
    )
    assert torch.equal(whole.codes, torch.cat([half.codes for half in halves], dim=1))
    assert torch.equal(whole.scales, torch.cat([half.scales for half in halves]))
    if whole.order is not None:
        assert torch.equal(whole.order, torch.cat([half.order for half in halves]))


def test_no_cut_goes_through_a_group(wide, tmp_path):
    LAYOUTS["awq"](folder := shutil.copytree(wide, tmp_path / "quantized"))
    with pytest.raises(StartupError, match=r"these do: 1$"):
        shard([read_spec(folder).with_layers(lambda each: replace(each, mlp=MlpSpec(384)))], 0, 2)


def test_each_rank_puts_its_own_card_first(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("os.environ", environment := {"CUDA_VISIBLE_DEVICES": "4,6,GPU-a,7"})
    claim_gpu(1, 3)
    assert environment == {"CUDA_VISIBLE_DEVICES": "6,GPU-a,4"}
    with pytest.raises(StartupError, match="needs 8 GPUs, and there are 4"):
        claim_gpu(0, 8)
