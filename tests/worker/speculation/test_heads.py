"""A head's drafts are those of a plain reference, whatever its requests go through."""

import json
import logging
import os
import shutil
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed

from headrace.server.process.download import resolve_draft
from headrace.wire.drafts import DraftCosts
from headrace.wire.errors import StartupError
from headrace.wire.plan import Sampling
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.cuda.ops import _key, key_of_call
from headrace.worker.backends.plain import ops
from headrace.worker.base.batch import SLOT
from headrace.worker.model.specs import Epilogue
from headrace.worker.speculation.backlog import Backlog
from headrace.worker.speculation.draft_head import _without_queries
from headrace.worker.start import draft_heads
from tests.checkpoints import edit_config, edit_tensors, tiny_checkpoint, tiny_variant
from tests.heads import tiny_dflash, tiny_mtp
from tests.worker.drafting import FREE, Drafting
from tests.worker.engine import Engine, random_prompts
from tests.worker.ranks import TwoRanks

VOCAB = 24
SMALL = {"vocab_size": VOCAB, "eos_token_id": None}
MASK = {"mask_token_id": VOCAB - 1}
LIMITS = {"max_running": 5, "kv_blocks": 64, "block_size": 8, "max_model_len": 200}
PROMPTS = random_prompts([1, 7, 70, 16, 9], VOCAB)
# With the verifier's noise, a random head is often right where the noise decides.
WARM = Sampling(1.5, seed=5)
SAMPLINGS = [Sampling(), WARM, Sampling(2, top_k=9, top_p=0.8, seed=6), WARM, Sampling(9, seed=7)]
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}

large = pytest.mark.skipif(not os.environ.get("HEADRACE_TEST_LARGE"), reason="it takes long")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """By name: a model's folder, and what --speculate is given."""

    def new():
        return tmp_path_factory.mktemp("heads")

    @cache
    def source(name):
        if name.startswith("qwen3"):
            model = tiny_variant(new(), name, linear_value_head_dim=16, **SMALL)
            return tiny_mtp(model), "mtp"
        if name == "dflash":
            model = tiny_checkpoint(new(), num_hidden_layers=4, **SMALL)
            return model, tiny_dflash(new(), model, taps=[2, 0], block_size=16, **MASK)
        # Its layers lie in two caches, and in pools of their own.
        model = tiny_variant(new(), "gpt-oss", num_hidden_layers=2, **SMALL)
        own = {"sliding_window": 8, "block_size": 5, "head_dim": 32, "attention_bias": True}
        return model, tiny_dflash(new(), model, **SLIDING | MASK | own)

    return source


@pytest.fixture(scope="module")
def cases(sources):
    return cache(lambda name: Drafting(*sources(name), kv_offload_gib=0.002, **LIMITS))


@pytest.fixture(params=["qwen3.5", "dflash"])
def case(cases, request):
    cases(request.param).restart()
    return cases(request.param)


def tokens(answers):
    return [each.tokens for each in answers]


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next", "dflash", "windows"])
def test_chunked_and_batched_after_accepted_and_rejected_drafts(cases, name):
    case = cases(name)
    case.restart(max_batch_tokens=40)
    answers = case.check(PROMPTS, 16, SAMPLINGS, every=1)
    assert 10 < case.load.accepted_tokens < case.load.draft_tokens - 10
    case.restart(draft_costs=None)
    assert tokens(answers) == tokens(case.engine.generate(PROMPTS, 16, SAMPLINGS))


def test_after_steps_without_drafts(case, monkeypatch):
    """The cost model is swayed by the lengths, so that plain and drafting steps take turns."""

    def of_step(self, drafts, lengths, *rest, **options):
        return 99 if drafts and max(lengths) // 6 % 2 else 1

    monkeypatch.setattr(DraftCosts, "of_step", of_step)
    case.restart()
    _, steps = case.generate(PROMPTS[3:4], 30)
    assert 8 < len(steps) < 20
    case.check(PROMPTS[:2], 20, WARM)


@pytest.mark.parametrize("name", ["qwen3.5", "dflash", "windows"])
def test_after_answers_without_any_drafts(cases, name, monkeypatch):
    """Their KV is made in a few batches, while rows end, join and take each other's blocks."""
    case, flushes = cases(name), []
    launch = Backlog._launch
    monkeypatch.setattr(Backlog, "_launch", lambda *given: flushes.append(launch(*given)))
    case.restart(kv_blocks=24)
    drafting = case.engine.scheduler._speculation
    prompts = random_prompts([50, 44], VOCAB, seed=2)
    with monkeypatch.context() as patch:
        patch.setattr(drafting, "_costs", None)
        answers = case.engine.generate(prompts, 30, WARM, every=9)
    assert 0 < len(flushes) < 10
    turns = [[*prompt, *each.tokens, 3] for prompt, each in zip(prompts, answers, strict=True)]
    assert min(each.cached_tokens for each in case.check(turns, 4, WARM)) >= 64


@pytest.mark.parametrize("name", ["qwen3.5", "dflash", "windows"])
def test_a_gpu_would_have_kernels_for_a_heads_kv(cases, name):
    head = cases(name).head
    compiled = {_key(each) for each in head.spec.distinct_products}
    for layer in head.weights.layers:
        linear, _ = _without_queries(layer)
        assert len(linear.weight) == 2 * layer.spec.mixer.kv_heads * layer.spec.mixer.head_dim
        assert key_of_call(Epilogue.STORE, linear) in compiled


def test_a_backlog_holds_no_slot_twice_though_a_window_takes_its_own_blocks_again(
    cases, monkeypatch
):
    case, slots = cases("windows"), []
    case.restart(kv_blocks=[24, 4], draft_costs=None)
    monkeypatch.setattr(
        case.head._backlog, "_store", lambda _, places: slots.append(places[1, :, SLOT].tolist())
    )
    case.engine.generate(PROMPTS[1:2], 45)
    real = [[slot for slot in each if slot] for each in slots]
    assert all(len(set(each)) == len(each) for each in real)
    assert len(set().union(*real)) < sum(map(len, real))


def test_from_the_cache_and_from_the_host(case):
    history, flush = random_prompts([70, 110], VOCAB, seed=1)
    case.restart(kv_blocks=16)
    case.engine.generate([history], 1)
    (stayed,) = case.check([[*history, 3, 4]], 6)
    case.engine.generate([flush], 12)
    (restored,) = case.check([[*history, 5]], 6)
    assert stayed.cached_tokens == restored.cached_tokens >= 56
    assert case.load.restored_bytes > 0


def test_a_cached_block_is_never_written_again(case):
    """Not even MTP's last slot, which was made with the token that followed it then."""
    history, pools = PROMPTS[2], case.engine.runner.forward.pools.by_head_layer
    cached = [case.engine.generate([history], 1) for _ in range(2)][1][0].cached_tokens
    before, blocks = [each.clone() for each in pools], slice(1, 1 + cached // 8)
    (answer,) = case.engine.generate([[*history[:cached], (history[cached] + 1) % VOCAB]], 9)
    assert answer.cached_tokens == cached > 0
    for old, new in zip(before, pools, strict=True):
        assert old[blocks].all() and torch.equal(old[blocks], new[blocks])
        assert not torch.equal(old, new)


def test_preempted(case):
    case.restart(kv_blocks=9)
    case.check(random_prompts([20, 22], VOCAB), 26, SAMPLINGS[3:])
    assert case.load.preemptions > 0


def test_up_to_the_last_position(case):
    (answer,) = case.check(random_prompts([188], VOCAB), 12, WARM)
    assert len(answer.tokens) == 12


def test_drafts_heed_biases_and_penalties(case):
    (answer,) = case.engine.generate(PROMPTS[1:2], 25, Sampling(logit_bias=((5, 99.0),)))
    assert answer.tokens == [5] * 25
    assert case.load.accepted_tokens >= 18


def test_attention_that_needs_positions_on_the_host(cases, monkeypatch):
    case = cases("dflash")
    case.restart()
    for attention in case.head.decoder.mixers.values():

        def prepare(batch, attention=attention, real=attention.prepare):
            real(batch)
            attention._speculative = False  # so it goes by the batch's lengths, as FlashInfer does

        monkeypatch.setattr(attention, "prepare", prepare)
    monkeypatch.setattr(case.head, "needs_positions", True)
    case.check(PROMPTS[:2], 12, WARM)


def test_the_small_heads(sources, monkeypatch):
    """They are rounded copies, and the narrow one is used only while the text keeps to it."""
    monkeypatch.setattr(draft_heads, "_small_vocabularies", lambda *_: (VOCAB, 16))
    monkeypatch.setattr(ops, "RESCORED", 3)
    case = Drafting(*sources("qwen3.5"), **LIMITS)
    low = Sampling(logit_bias=tuple((token, -99.0) for token in range(16, VOCAB)))
    common, rare = random_prompts([9], 16), random_prompts([9], VOCAB)
    for prompts, sampling, is_narrow in [(common, low, True), (rare, WARM, False)]:
        _, steps = case.generate(prompts, 20, sampling)
        step, expected = steps[0]  # the last
        assert step.logits[:, 16:].isinf().all() == is_narrow
        errors = (step.logits - expected).abs()
        assert ((errors < 1e-5).sum(dim=1) >= 3).all()
        assert 0.01 < errors[:, :16].mean() / expected.std() < 0.2


@pytest.mark.parametrize("name", ["qwen3.5-moe", "dflash"])
def test_random_weights_need_only_the_configs(sources, name, tmp_path):
    model, head = sources(name)
    for copy, folder in [("model", model)] + [("head", head)] * (head != "mtp"):
        shutil.copytree(folder, tmp_path / copy, ignore=shutil.ignore_patterns("*.safetensors"))
    speculate = "mtp" if head == "mtp" else str(tmp_path / "head")
    settings = {"quantization": "int8", "kv_cache_dtype": "fp8"} | LIMITS
    engine = Engine(tmp_path / "model", speculate=speculate, random_weights=True, **settings)
    engine.forget(draft_costs=FREE)
    engine.generate(PROMPTS[1:2], 16, Sampling(9, seed=1))
    assert engine.scheduler.load().accepted_tokens > 4


def check_rank(source, **settings):
    case = Drafting(*source, tensor_parallel=2, **LIMITS | settings)
    answers = case.check(PROMPTS, 16, SAMPLINGS, every=1)
    distributed.destroy_process_group()
    return tokens(answers)


@large
def test_two_ranks(sources, tmp_path):
    with TwoRanks() as ranks:
        for name in ("qwen3.5", "qwen3.5-moe", "dflash", "windows"):
            start = partial(check_rank, sources(name), rendezvous=str(tmp_path / name))
            first, second = [ranks.submit(start, rank=rank) for rank in (0, 1)]
            assert first.result() == second.result()


def test_the_log_mentions_a_head_that_is_not_used(sources, caplog):
    with caplog.at_level(logging.INFO):
        Engine(sources("qwen3.5")[0], **LIMITS)
    assert "an MTP head that is not used; --speculate mtp" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "is a DFlash2DraftModel head, which is not"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "is a LlamaForCausalLMEagle3 head"),
        ({"architectures": ["Qwen3DSparkModel"]}, "is a Qwen3DSparkModel head"),
        ({"speculators_config": {"algorithm": "dflash"}}, "of the speculators library"),
        ({"dflash_config": {"conv_kernel_size": 2}}, "with 'conv_kernel_size' is not supported"),
        ({"dflash_config": {"use_swa": True}}, "use_swa = True is not supported"),
        ({"dflash_config": {"target_layer_ids": [0]}}, "missing required field `mask_token_id`"),
        ({"dflash_config": MASK | {"target_layer_ids": [0, 3]}}, "only the model's layers 0 to 2"),
        ({"dflash_config": MASK | {"target_layer_ids": [0]}}, "fc.weight has shape"),
        ({"dflash_config": {"mask_token_id": 24, "target_layer_ids": [0]}}, "24 is beyond"),
        ({"sample_from_anchor": True}, "sample_from_anchor = True is not supported"),
        ({"hidden_size": 128}, "for another model: its hidden_size is 128, not 64"),
        ({"vocab_size": 128256}, "for another model: its vocab_size is 128256, not 24"),
        ({"num_target_layers": 36}, "its num_target_layers is 36, not 4"),
        (SLIDING | {"sliding_window": 8, "is_causal": False}, "without a causal mask"),
    ],
)
def test_other_heads_are_refused_by_name(sources, tmp_path, changes, cause):
    model, head = sources("dflash")
    edit_config(copy := shutil.copytree(head, tmp_path / "head"), **changes)
    with pytest.raises(StartupError, match=cause):
        Engine(model, speculate=str(copy), **LIMITS)


def test_the_server_names_another_head_before_it_misses_the_weights(sources, tmp_path):
    config = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="is an EAGLE-3 head, which is not supported"):
        resolve_draft(EngineSettings(speculate=str(tmp_path)))
    head = sources("dflash")[1]
    assert resolve_draft(EngineSettings(speculate=str(head))) == head
    assert resolve_draft(EngineSettings(speculate="mtp")) is None


def test_an_mtp_head_loads_exactly_or_is_refused(sources, tmp_path):
    with pytest.raises(StartupError, match="model_type 'qwen3' has no MTP head"):
        Engine(sources("dflash")[0], speculate="mtp")
    folder = shutil.copytree(sources("qwen3.5")[0], tmp_path / "model")
    own = [name for name in load_file(folder / "model.safetensors") if name.startswith("mtp.")]
    second = "mtp.layers.1.input_layernorm.weight"
    for dropped, added, cause in [
        ([], {second: torch.ones(64)}, f"{second} has no place"),
        (["mtp.norm.weight"], {}, "has no tensor mtp.norm.weight"),
        (["mtp.fc.weight"], {}, "has no tensor mtp.fc.weight"),
        ([*own, second], {}, r"has no mtp\.\* tensors"),
    ]:
        edit_tensors(folder, *dropped, **added)
        with pytest.raises(StartupError, match=cause):
            Engine(folder, speculate="mtp", **LIMITS)
