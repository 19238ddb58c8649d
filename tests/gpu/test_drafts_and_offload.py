"""Speculation and the host cache on a GPU, on each path."""

import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from headrace.scheduler.acceptance import Acceptance
from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Join, Plan, Sampling, Transfer
from tests.checkpoints import edit_tensors
from tests.gpu.cases import SETTINGS, VOCAB, Case
from tests.worker.engine import Engine, random_prompts

pytestmark = pytest.mark.needs_gpu

FREE = DraftCosts(0, 0, 0, 0)
REPEATING = Sampling(presence_penalty=-1, frequency_penalty=-1, min_tokens=9, stop_ids=(1,))


@pytest.fixture(scope="module")
def similar(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("similar") / "model")
    head = load_file(copy / "model.safetensors")["lm_head.weight"]
    edit_tensors(copy, **{"lm_head.weight": head + 0.003 * torch.randn_like(head)})
    return copy


@pytest.mark.parametrize("kernels", ["auto", "portable", "general"])
def test_a_draft_model(folder, similar, kernels):
    case = Case(folder, kernels, speculate=str(similar))
    for lengths in ([700], [5, 1300, 33], range(10, 100, 10)):
        case.engine.forget(draft_costs=FREE)
        prompts = random_prompts(lengths, VOCAB)
        case.check(prompts, case.engine.generate(prompts, 60, every=2))
        load = case.engine.scheduler.load()
        assert load.draft_tokens / 4 < load.accepted_tokens < load.draft_tokens


@pytest.mark.parametrize("kernels", ["auto", "general"])
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_ngrams(folder, kernels, cuda_graphs):
    case = Case(folder, kernels, speculate="ngram", cuda_graphs=cuda_graphs)
    case.engine.forget(draft_costs=FREE)
    prompts = random_prompts([5, 700, 33], VOCAB)
    case.check(prompts, case.engine.generate(prompts, 60, REPEATING, every=2), greedy=False)
    load = case.engine.scheduler.load()
    assert 30 < load.accepted_tokens < load.draft_tokens


@pytest.mark.parametrize("kernels", ["auto", "portable", "general"])
def test_padded_steps_of_64_requests_between_chunks(folder, kernels, monkeypatch):
    case = Case(folder, kernels, speculate="ngram", max_running=64, max_batch_tokens=256)
    case.engine.forget(draft_costs=FREE)
    monkeypatch.setattr(Acceptance, "expected_tokens", lambda self, drafts, _: 1.0 + drafts)
    plans, run = [], case.engine.runner.run
    monkeypatch.setattr(case.engine.runner, "run", lambda plan: plans.append(plan) or run(plan))
    prompts = random_prompts([*range(5, 65), 4000], VOCAB)
    case.check(prompts, case.engine.generate(prompts, 150, REPEATING), greedy=False)
    assert any(48 < len(plan.rows) < 64 and plan.drafts for plan in plans)
    assert any(not all(chunk.samples) and after.drafts for chunk, after in pairwise(plans))
    load = case.engine.scheduler.load()
    assert 1000 < load.accepted_tokens < load.draft_tokens


def test_ngrams_in_a_draft_models_place(folder, similar):
    case = Case(folder, "auto", speculate=str(similar))
    case.engine.forget(draft_costs=DraftCosts(0, 0, 0, 0, offers_lookup=True))
    prompts = random_prompts([5, 2500], VOCAB)
    biased = Sampling(logit_bias=((4, 100.0),))  # which the draft model does not see
    case.check(prompts, case.engine.generate(prompts, 80, biased), greedy=False)
    assert case.engine.scheduler.load().accepted_tokens > 80


@pytest.mark.hopper
@pytest.mark.parametrize("source", ["ngram", "model"])
def test_steps_with_drafts_neither_compile_nor_wait(folder, similar, source, monkeypatch):
    import triton

    speculate = "ngram" if source == "ngram" else str(similar)
    engine = Engine(folder, speculate=speculate, **SETTINGS | {"keep_logits": False})
    compiled, runs, run = [], [], engine.runner.run
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw))
    samplings = [REPEATING, Sampling(0.7, top_k=20, top_p=0.9, logprobs=2), Sampling()]
    prompts = random_prompts([7, 1100, 301], VOCAB)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for cycles in (0, 40_000_000):
            monkeypatch.setattr(engine.runner, "run", lambda p, n=cycles: delay(n) or run(p))
            engine.forget(draft_costs=FREE)
            runs.append([each.tokens for each in engine.generate(prompts, 30, samplings, every=2)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled and runs[0] == runs[1]
    assert engine.scheduler.load().accepted_tokens > 0


def delay(cycles):
    torch.cuda._sleep(cycles)


def test_blocks_come_back_from_the_host(folder):
    case = Case(folder, "auto", kv_blocks=200, kv_offload_gib=0.1)
    engine = case.engine
    history, flush, short = random_prompts([2000, 3100, 9], VOCAB)
    engine.generate([history], 1)
    (stayed,) = engine.generate([history], 8)
    engine.generate([flush], 1)
    (restored,) = engine.generate([history], 8)
    assert restored.cached_tokens == stayed.cached_tokens == 1984
    assert torch.equal(torch.stack(restored.logits), torch.stack(stayed.logits))

    restored_alone = engine.scheduler.load().restored_bytes
    prompts = [short, flush[:1500], history[:1500], history[1:200]]
    case.check(prompts, engine.generate(prompts, 100, every=3))
    load = engine.scheduler.load()
    assert load.preemptions > 0 and load.restored_bytes > restored_alone


@pytest.mark.parametrize("late", ["copies", "steps"])
def test_each_stream_waits_for_the_other(folder, late, monkeypatch):
    """A block is saved in the plan after the one that writes it, and overwritten at once."""
    settings = SETTINGS | {"keep_logits": False, "kv_blocks": 8, "max_running": 1}
    engine = Engine(folder, kv_offload_gib=0.1, **settings)
    runner = engine.runner
    owner, name = (
        (runner.forward.device, "transfer") if late == "copies" else (runner.forward, "run")
    )
    launch = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *each: delay(60_000_000) or launch(*each))
    one, other = random_prompts([128, 128], VOCAB)
    joins = [
        Join(0, torch.tensor(each).int().numpy().tobytes(), 128, Sampling(), [[*range(1, 9)]])
        for each in (one, other)
    ]
    saves, loads = ([Transfer(n + 1, n, to_host) for n in range(8)] for to_host in (True, False))
    whole, last = ([0], [0], [128], [False]), ([0], [127], [1], [False])
    runner.run(Plan(joins[:1], [], *whole))
    expected = engine.pool[:, 1:8].clone()
    runner.run(Plan(joins[1:], [], *whole, transfers=saves, after_transfers=1))
    overwritten = engine.pool[:, 1:8].clone()
    runner.run(Plan([], [], *last, transfers=loads, after_transfers=2))
    assert torch.equal(engine.pool[:, 1:8], expected) and not torch.equal(overwritten, expected)


@pytest.mark.parametrize("blocks", [50, 2**31 // 8192 + 50])
def test_transfers_of_layers_that_lie_any_distance_apart(device, blocks):
    pool = torch.zeros((2, blocks, 8192), dtype=torch.uint8, device="cuda").transpose(0, 1)
    pool[[1, 2, -1]] = expected = torch.randint_like(pool[:3], 256)
    pairs = [(1, 2, True), (2, 0, True), (blocks - 1, 1, True), (blocks - 1, 0, False)]
    pairs += [(1, 1, False), (2, 2, False), (2, 0, True)]
    on_host = device.host_bytes((3, 2, 8192))
    device.transfer([Transfer(*each) for each in pairs], pool, on_host)
    assert torch.equal(pool[[2, -1, 1]], expected) and not pool[3:-1].any()
    assert torch.equal(on_host, expected[[0, 2, 0]].cpu())
