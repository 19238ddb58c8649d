"""Draft heads beside the other features. Each test starts engines of its own, which takes long."""

import os
import shutil

import pytest
import torch

from headrace.wire.adapters import Adapter
from headrace.wire.plan import Sampling
from headrace.wire.weights import Sleep, Wake
from tests.adapters import peft_adapter
from tests.checkpoints import edit_tensors, tiny_variant
from tests.heads import tiny_dflash, tiny_mtp
from tests.worker import constraints
from tests.worker.drafting import FREE, Drafting
from tests.worker.engine import Engine, random_prompts
from tests.worker.invariance import Requests
from tests.worker.loading.test_hybrids import WIDE
from tests.worker.loading.test_layouts import LAYOUTS
from tests.worker.updating import command

pytestmark = pytest.mark.slow
large = pytest.mark.skipif(not os.environ.get("HEADRACE_TEST_LARGE"), reason="it takes long")

LIMITS = {"max_running": 4, "kv_blocks": 40, "max_model_len": 200}
PROMPTS, WARM = random_prompts([9, 40], 256), Sampling(3.0, seed=1)


@pytest.fixture(scope="module", params=["mtp", "dflash"])
def source(request, tmp_path_factory):
    model, head = (tmp_path_factory.mktemp(request.param) for _ in range(2))
    if request.param == "mtp":
        return tiny_mtp(tiny_variant(model, "qwen3.5")), "mtp"
    return tiny_variant(model, "qwen3.5"), tiny_dflash(head, model)


@large
@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3.5", "awq"), ("qwen3.5-moe", "qwen-fp8"), ("qwen3-next", "compressed-int4")],
)
def test_quantized_checkpoints(tmp_path, name, layout):
    folder = tiny_mtp(tiny_variant(tmp_path / "quantized", name, **WIDE))
    dense = shutil.copytree(folder, tmp_path / "dense")
    edit_tensors(dense, **(meant := LAYOUTS[layout](folder)))
    assert "mtp.layers.0.self_attn.q_proj.weight" in meant
    Drafting(folder, "mtp", reference=dense, **LIMITS).check(PROMPTS, 8, WARM)


@large
def test_a_quantized_checkpoint_whose_head_is_not(tmp_path):
    folder = tiny_variant(tmp_path / "quantized", "qwen3.5-moe", **WIDE)
    dense = shutil.copytree(folder, tmp_path / "dense")
    edit_tensors(dense, **LAYOUTS["gptq-4-v2"](folder))
    head = Drafting(tiny_mtp(dense), "mtp", **LIMITS).reference
    edit_tensors(folder, **head.state_dict(prefix="mtp."))
    Drafting(folder, "mtp", reference=dense, **LIMITS).check(PROMPTS, 8, WARM)


def test_constraints_and_forced_tokens(source):
    """The head drafts as the reference does also after steps that a grammar took."""
    case = Drafting(*source, vocabulary=constraints.vocabulary(), **constraints.LIMITS)
    case.engine.runner.speculator.forced.costs = FREE
    samplings = [constraints.under(each, 3.0) for each in (constraints.JSON, constraints.REGEX)]
    expected = constraints.one_by_one(case.engine, PROMPTS, samplings)
    case.restart()
    answers = case.check(PROMPTS, constraints.MOST, samplings)
    assert constraints.tokens(answers) == constraints.tokens(expected)
    assert case.load.accepted_tokens > 5


def test_deterministic(source):
    folder, head = source
    engine = Engine(folder, speculate=str(head), deterministic=True, keep_logits=True, **LIMITS)
    Requests(engine, [5, 40, 17], 12).check_with_drafts()


@large
def test_an_adapter(source, tmp_path):
    """The head reads the adapted model's states, and is not adapted itself."""
    adapted = peft_adapter(source[0], tmp_path, target_modules=["q_proj", "down_proj"])
    case = Drafting(*source, lora=(f"a={tmp_path}",), **LIMITS)
    plain = case.check(PROMPTS, 8)
    case.model = adapted.merge_and_unload()
    answers = case.check(PROMPTS, 8, adapters=[Adapter(0, 1)] * 2)
    assert constraints.tokens(answers) != constraints.tokens(plain)


@large
def test_after_sleep(source):
    case = Drafting(*source, admin=True, **LIMITS)
    command(case.engine, Sleep())
    assert not case.head.weights.fc.any()
    command(case.engine, Wake())
    case.restart()
    case.check(PROMPTS, 8, WARM)


@large
def test_a_head_that_overflows_changes_no_answer(source):
    folder, head = source
    engine = Engine(folder, speculate=str(head), **LIMITS)
    engine.forget(draft_costs=None)
    expected = engine.generate(PROMPTS, 12, WARM)
    engine.runner.forward.head.weights.fc.fill_(torch.inf)
    engine.forget(draft_costs=FREE)
    assert engine.generate(PROMPTS, 12, WARM) == expected
    assert engine.scheduler.load().draft_tokens > 0
