"""Adapters on a GPU, against transformers' models with each one merged in."""

from copy import copy, deepcopy

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.adapters import Adapter, FillAdapter
from headrace.wire.plan import Sampling
from headrace.worker.kernels.runtime.nvrtc import Kernel
from tests.bench.adapters import random_adapter
from tests.gpu.cases import SETTINGS, VOCAB, Case
from tests.worker.engine import Engine, random_prompts, relative_error

pytestmark = pytest.mark.needs_gpu

RANKS = (16, 8, 40)
CYCLE = [Adapter(0, 1), Adapter(1, 2), None, Adapter(2, 3)]
# Lengths, and steps between arrivals.
BATCHES = {
    "alone": ([128], 0),
    "seven-rows": (range(1, 160, 23), 2),
    "sixteen-rows": ([40] * 16, 0),
    "beyond-the-gemv": (range(10, 380, 10), 0),
    "a-long-chunk-beside-decoding": ([40, 2500, 9, 1100], 3),
}


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("adapters")
    return [random_adapter(folder, home / str(rank), rank, seed=rank, size=0.3) for rank in RANKS]


def flags(adapters):
    return {"lora": tuple(f"{each.name}={each}" for each in adapters)}


def merged(case, adapter):
    tensors, own = load_file(adapter / "adapter_model.safetensors", "cuda"), copy(case)
    own.exact, own.theirs = deepcopy(case.exact), deepcopy(case.theirs)
    for name in (name for name in tensors if "lora_A" in name):
        delta = tensors[name.replace("lora_A", "lora_B")].float() @ tensors[name].float()
        path = name.removeprefix("base_model.model.").replace(".lora_A", "")
        own.theirs.get_parameter(path).copy_(own.exact.get_parameter(path).add_(delta))
    return own


@pytest.fixture(scope="module", params=["auto", "general"])
def loaded(request, folder, adapters):
    """The case of each slot, and then that of the base model."""
    case = Case(folder, request.param, speculate="ngram", max_loras=4, **flags(adapters))
    return [*(merged(case, each) for each in adapters), case]


@pytest.fixture
def cases(loaded):
    loaded[-1].engine.forget(draft_costs=None)
    return loaded


def in_turn(prompts):
    return [CYCLE[at % len(CYCLE)] for at in range(len(prompts))]


def check(cases, prompts, answers, **options):
    for adapter, prompt, answer in zip(in_turn(prompts), prompts, answers, strict=True):
        cases[adapter.slot if adapter else -1].check([prompt], [answer], **options)


@pytest.mark.parametrize("name", BATCHES)
def test_a_mixed_batch(cases, name):
    lengths, every = BATCHES[name]
    prompts, engine = random_prompts(lengths, VOCAB), cases[-1].engine
    check(cases, prompts, engine.generate(prompts, 20, every=every, adapters=in_turn(prompts)))


def test_with_drafts(cases):
    (engine := cases[-1].engine).forget()
    prompts = [each * 8 for each in random_prompts([3, 4, 5, 6], VOCAB)]
    repeating = Sampling(presence_penalty=-2, frequency_penalty=-2)
    answers = engine.generate(prompts, 40, repeating, adapters=in_turn(prompts))
    assert engine.scheduler.load().accepted_tokens
    check(cases, prompts, answers, greedy=False)


def test_the_graphs_see_an_adapter_that_is_loaded_later(cases, adapters):
    prompts, engine = random_prompts([50], VOCAB), cases[-1].engine
    for version, slot in enumerate((2, 1), start=10):
        engine.runner.handlers[FillAdapter](FillAdapter(3, str(adapters[slot])))
        cases[slot].check(prompts, engine.generate(prompts, 10, adapters=[Adapter(3, version)]))


def all_logits(engine, lengths, adapted=True):
    engine.forget(draft_costs=None)
    prompts = random_prompts(lengths, VOCAB)
    answers = engine.generate(prompts, 40, adapters=in_turn(prompts) if adapted else None)
    return torch.stack([torch.stack(answer.logits) for answer in answers])


def test_a_batch_without_adapters_has_the_bits_of_a_server_without(folder, adapters):
    engines = Engine(folder, **SETTINGS), Engine(folder, **SETTINGS, **flags(adapters))
    assert torch.equal(*(all_logits(each, [30, 200, 7], adapted=False) for each in engines))


@pytest.mark.hopper
def test_dependent_launch_changes_no_bit(folder, adapters, monkeypatch):
    engine, lengths = Engine(folder, **SETTINGS, **flags(adapters)), range(20, 36)
    runs = [all_logits(engine, lengths) for _ in range(5)]
    monkeypatch.setattr(Kernel, "dependent_launch", False)
    in_order = all_logits(Engine(folder, **SETTINGS, **flags(adapters)), lengths)
    assert all(torch.equal(each, in_order) for each in runs)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_over_quantized_weights(folder, adapters, quantization):
    """Against the CPU, which rounds the weights alike. Below 65 tokens, x is not rounded to FP8."""
    settings = SETTINGS | flags(adapters) | {"quantization": quantization}
    prompts = random_prompts([20, 9, 5, 14], VOCAB)
    ours, exact = (
        Engine(folder, **settings | {"device": device}).generate(prompts, 8, adapters=CYCLE)
        for device in ("cuda", "cpu")
    )
    for one, other in zip(ours, exact, strict=True):
        for step in range(8):
            assert relative_error(one.logits[step], other.logits[step]) < 0.03
            if one.tokens[step] != other.tokens[step]:
                break  # a near-tie
