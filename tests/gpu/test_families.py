"""Experts, mixed attention and recurrent layers at their real widths, cut to a few layers."""

import gc
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Sampling
from tests.bench.shapes import FULL, SIZES, SLIDING, shape_fields
from tests.checkpoints import randomize
from tests.gpu.cases import SETTINGS, VOCAB
from tests.worker.engine import Engine, random_prompts, reference_logits, relative_error
from tests.worker.loading.test_experts import to_mxfp4
from tests.worker.ranks import TwoRanks

pytestmark = pytest.mark.needs_gpu

REPEATING = Sampling(presence_penalty=-1, frequency_penalty=-1)
ROUTERS = (".gate.weight", ".router.weight", ".router.proj.weight")


def sized(model_type, *sizes, **fields):
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=False)), **fields}


WIDTHS = {
    "qwen3-30b-a3b": shape_fields("qwen3-30b-a3b", 2),
    "gpt-oss-20b": shape_fields("gpt-oss-20b", 2),
    "gpt-oss-20b-bf16": shape_fields("gpt-oss-20b", 2),
    "gemma-4-26b-a4b": shape_fields("gemma-4-26b-a4b", 2),
    "gemma-4-31b": shape_fields("gemma-4-31b", 2),
    "qwen3.5-4b": shape_fields("qwen3.5-4b", 8),
    "qwen3.5-35b-a3b": shape_fields("qwen3.5-35b-a3b", 8, num_experts=32),
    "gemma-3-12b": sized(
        "gemma3_text", 2, 3840, 15360, 16, 8, sliding_window=1024, layer_types=[SLIDING, FULL]
    ),
    "mixtral-8x7b": sized("mixtral", 1, 4096, 14336, 32, 8),
    "granite-1b-a400m": sized(
        *("granitemoe", 3, 1024, 512, 16, 8),
        num_local_experts=32,
        num_experts_per_tok=8,
        attention_multiplier=1 / 64,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
    ),
}


def route_by_token(model):
    """Leaves the choice of experts no near-tie, since one other choice outweighs all rounding.

    No layer writes to a token's first features, and they bar it from all experts but a few. The
    rest of the router still weighs those.
    """
    tensors, config = model.state_dict(), model.config
    routers = [each for name, each in tensors.items() if name.endswith(ROUTERS)]
    if not routers:
        return
    count = len(routers[0])
    chosen = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    barred = torch.rand(VOCAB, count).argsort(dim=1) >= chosen
    tensors["model.embed_tokens.weight"][:, :count] = -0.02 * barred
    for router in routers:
        router[:, :count] = 1e4 * torch.eye(count)[torch.randperm(count)]
    for name, tensor in tensors.items():
        if name.endswith("experts.down_proj") and config.model_type != "gpt_oss":
            tensor[:, :count] = 0
        elif "experts.down_proj" in name:
            tensor[..., :count] = 0
        elif any(each in name for each in ("o_proj", "out_proj", "down_proj")):
            tensor[:count] = 0


class Family:
    def __init__(self, folder, name):
        fields = WIDTHS[name] | {"vocab_size": VOCAB, "max_position_embeddings": 8400}
        fields.pop("quantization_config", None)
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = AutoConfig.for_model(**fields | {"pad_token_id": None})
            self.theirs, self.exact = (
                AutoModelForCausalLM.from_config(deepcopy(config), dtype=dtype)
                .requires_grad_(False)
                .eval()
                for dtype in (torch.bfloat16, torch.float32)
            )
            randomize(self.theirs, deviation=0.02)
            route_by_token(self.theirs)
            for key, rates in self.theirs.state_dict().items():
                if key.endswith("A_log"):  # decays from nearly 1 to nearly 0
                    rates.copy_(torch.linspace(-10, 3, len(rates)))
            self.theirs.save_pretrained(folder)
            if name == "gpt-oss-20b":
                self.theirs.load_state_dict(to_mxfp4(folder), strict=False)
        self.exact.load_state_dict(self.theirs.state_dict())
        self.folder = folder

    def check(self, pairs):
        """No further from float32 than 1.5 times transformers' own error in 16 bits."""
        for prompt, answer in pairs:
            exact = reference_logits(self.exact, prompt, answer.tokens)
            theirs = reference_logits(self.theirs, prompt, answer.tokens)
            ours = torch.stack([torch.as_tensor(row) for row in answer.logits])
            assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact), len(prompt)


@pytest.fixture(scope="module", params=WIDTHS)
def family(request, tmp_path_factory):
    yield Family(tmp_path_factory.mktemp("family"), request.param)
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("kernels", ["auto", "general"])
def test_every_route(family, kernels):
    options = {"kernels": kernels, "speculate": "ngram", "kv_offload_gib": 0.5}
    engine, pairs = Engine(family.folder, **SETTINGS | options), []

    def answer(prompts, *arguments, **options):
        answers = engine.generate(prompts, *arguments, **options)
        pairs.extend(zip(prompts, answers, strict=True))
        return answers

    engine.forget(draft_costs=None)
    answer(random_prompts([5, 700, 33, 2600, 1010], VOCAB), 24, every=3)
    answer(random_prompts(range(10, 380, 20), VOCAB), 16)
    answer(random_prompts(range(10, 250, 20), VOCAB, seed=5), 10)  # the GEMM's short tiles
    prefix, *tails = random_prompts([2064, *range(1, 100, 10)], VOCAB, seed=1)
    assert answer([prefix + tail for tail in tails], 16, every=1)[-1].cached_tokens >= 2048

    engine.forget(draft_costs=None, max_batch_tokens=200, kv_blocks=94)
    answer(random_prompts([170, 1270], VOCAB, seed=2), 64)
    assert engine.scheduler.load().preemptions > 0

    engine.forget(draft_costs=DraftCosts(0, 0, 0, 0))
    answer(random_prompts([110, 1100], VOCAB, seed=3), 48, REPEATING)
    answer(random_prompts(range(10, 200, 10), VOCAB, seed=4), 16, REPEATING)  # padded to 24 rows
    assert engine.scheduler.load().accepted_tokens > 0
    family.check(pairs)


@pytest.mark.parametrize("family", ["qwen3.5-4b"], indirect=True)
def test_next_turns_start_from_a_state_with_a_log(family):
    """Decoding leaves one in the answer's snapshot. A long tail is chunked, and a short one not."""
    engine = Engine(family.folder, **SETTINGS)
    prompt, *tails = random_prompts([101, 90, 3], VOCAB)
    [first] = engine.generate([prompt], 30)
    pairs = [(prompt, first)]
    for tail in tails:
        turn = [*prompt, *first.tokens, *tail]
        [answer] = engine.generate([turn], 12)
        assert answer.cached_tokens == 128
        pairs.append((turn, answer))
    family.check(pairs)


def test_two_ranks_that_share_the_card(family):
    prompts = random_prompts([5, 700, 33, 1200, 90, 140], VOCAB)
    with TwoRanks() as ranks:
        settings = SETTINGS | {"share_gpu": True, "max_batch_tokens": 1100}
        (first, _, _), (second, _, _) = ranks.generate(family.folder, prompts, 40, **settings)
    assert [each.tokens for each in first] == [each.tokens for each in second]
    family.check(zip(prompts, first, strict=True))
