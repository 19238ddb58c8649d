"""MTP and DFlash heads on a GPU, on each path: their drafts, and the answers that they speed up."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.plan import Sampling
from headrace.worker.start import draft_heads
from tests.checkpoints import edit_tensors, tiny_checkpoint, tiny_variant
from tests.gpu.cases import SETTINGS, SHAPE, VOCAB
from tests.heads import tiny_dflash, tiny_mtp
from tests.worker.drafting import FREE, Drafting, drawn
from tests.worker.engine import (
    Engine,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)

pytestmark = pytest.mark.needs_gpu

HYBRID = SHAPE | {"num_hidden_layers": 3, "head_dim": 256}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
# Every token takes all experts, so that no near-tie of the router outweighs rounding.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8}
EXPERTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
DFLASH = {"num_attention_heads": 8, "head_dim": 128, "intermediate_size": 2752, "block_size": 16}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
WARM = Sampling(3.0, seed=5)  # the noise often decides, so a random head is often right
SAMPLINGS = [Sampling(), WARM, Sampling(3.0, top_k=2000, seed=6)]


def tame(folder):
    """At this width, a tiny head's deviation would make its attention all but a hard maximum."""
    tensors = load_file(folder / "model.safetensors")
    own = [name for name in tensors if name.startswith(("mtp.", "fc.", "layers."))]
    scaled = {name: (tensors[name] * (0.3 if tensors[name].ndim > 1 else 1)) for name in own}
    edit_tensors(folder, **{name: each.bfloat16() for name, each in scaled.items()})
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @cache
    def source(name):
        folder, head = (tmp_path_factory.mktemp(name) for _ in range(2))
        if name.startswith("qwen"):
            fields = HYBRID | EXPERTS if name.endswith("moe") else HYBRID
            return tame(tiny_mtp(tiny_variant(folder, name, dtype="bfloat16", **fields))), "mtp"
        tiny_checkpoint(folder, dtype="bfloat16", **SHAPE)
        fields = DFLASH | SLIDING | {"sliding_window": 100} if name == "windows" else DFLASH
        return folder, tame(tiny_dflash(head, folder, **fields))

    return source


def check(case, models, lengths, max_tokens):
    """16 bits and the rounded head turn some near-ties. A wrong state or slot would turn most."""
    case.restart()
    prompts, samplings = random_prompts(lengths, VOCAB), (SAMPLINGS * len(lengths))[: len(lengths)]
    answers, steps = case.generate(prompts, max_tokens, samplings, every=2)
    for sampling in set(samplings):
        equal = [
            ours == theirs
            for step, logits in steps
            if step.sampling == sampling
            for ours, theirs in zip(
                step.drafts, drawn(logits, len(step.history), sampling), strict=True
            )
        ]
        assert sum(equal) > 0.75 * len(equal), (lengths, sampling)
    assert case.load.accepted_tokens > 0
    for prompt, answer in zip(prompts[:4], answers, strict=False):
        with torch.no_grad():
            exact, theirs = (reference_logits(each, prompt, answer.tokens) for each in models)
        ours = torch.stack(answer.logits)
        assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *((name, "auto") for name in ("qwen3.5", "qwen3.5-moe", "dflash", "windows")),
        *((name, path) for name in ("qwen3.5", "dflash") for path in ("portable", "general")),
    ],
)
def test_the_drafts_are_the_references(sources, name, kernels):
    case = Drafting(*sources(name), kernels=kernels, **SETTINGS)
    models = case.model, reference_model(sources(name)[0], "auto").to(case.model.device)
    check(case, models, [700, 5, 1300], 60)
    check(case, models, range(10, 210, 10), 48)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["qwen3.5", "dflash"])
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_steps_with_a_head_neither_compile_nor_wait(sources, name, quantization, monkeypatch):
    import triton

    monkeypatch.setattr(draft_heads, "_NARROW_VOCABULARY", 4096)
    folder, head = sources(name)
    settings = SETTINGS | {"keep_logits": False, "quantization": quantization}
    engine = Engine(folder, speculate=str(head), **settings)
    compiled, runs, run = [], [], engine.runner.run
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw))
    narrow = Sampling(3.0, seed=7, logit_bias=tuple((each, -99.0) for each in range(4096, VOCAB)))
    prompts = [[VOCAB - 1] * 7, *random_prompts([1100, 301], VOCAB)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for cycles in (0, 40_000_000):
            delayed = lambda plan, n=cycles: torch.cuda._sleep(n) or run(plan)  # noqa: E731
            monkeypatch.setattr(engine.runner, "run", delayed)
            engine.forget(draft_costs=FREE)
            runs.append([each.tokens for each in engine.generate(prompts, 30, SAMPLINGS, every=2)])
        engine.forget(draft_costs=FREE)
        engine.generate(random_prompts([90], 4096), 80, narrow)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled and runs[0] == runs[1]
    assert engine.scheduler.load().accepted_tokens > 10
    assert engine.runner.forward.head._vocabulary._narrow == (head == "mtp")
