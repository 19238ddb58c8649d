"""`--deterministic` through the real scheduler and runner, at real widths cut to a few layers."""

import json

import pytest
import torch

from headrace.wire.plan import Sampling
from tests.bench.shapes import SHAPES, SIZES, shape_fields
from tests.gpu.cases import VOCAB, Case
from tests.gpu.test_constraints import nothing_compiles
from tests.worker.engine import Engine, random_prompts
from tests.worker.invariance import SAMPLINGS, Requests

pytestmark = [pytest.mark.needs_gpu, pytest.mark.hopper]

_QWEN3_4B = dict(zip(SIZES, SHAPES["qwen3-4b"][1], strict=True)) | SHAPES["qwen3-4b"][2]
WIDTHS = {
    "qwen3-4b": _QWEN3_4B
    | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 128}
    | {"num_hidden_layers": 4, "dtype": "bfloat16"},
    "qwen3-30b-a3b": shape_fields("qwen3-30b-a3b", 2),
    "gpt-oss-20b": shape_fields("gpt-oss-20b", 2),
    "gemma-4-26b-a4b": shape_fields("gemma-4-26b-a4b", 2),
    "qwen3.5-35b-a3b": shape_fields("qwen3.5-35b-a3b", 5, num_experts=32),
}
SETTINGS = {"max_running": 80, "kv_blocks": 2000, "max_model_len": 8192, "speculate": "ngram"}
SETTINGS |= {"random_weights": True, "keep_logits": True, "deterministic": True}


@pytest.fixture(scope="module", params=WIDTHS)
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(WIDTHS[request.param]))
    return Engine(folder, "cuda", **SETTINGS)


def test_long_requests(engine):
    """Two answers cross a segment's border, and the longest histories are split."""
    requests = Requests(engine, [1, 500, 33, 4500, 1010, 2100], 30)
    requests.check_together()
    requests.check_together(every=3, max_batch_tokens=333)
    requests.check_cached()
    requests.check_with_drafts()
    requests.check_scores()
    requests.check_scores(max_batch_tokens=101)


def test_many_requests(engine):
    requests = Requests(engine, range(3, 213, 3), 20)
    requests.check_together()
    requests.check_together(every=1)
    requests.check_scores()


def test_preempted_requests(engine):
    Requests(engine, [20] * 6, 70).check_preempted(kv_blocks=16)


def test_once_ready_no_step_compiles_or_waits_for_the_gpu(engine, monkeypatch):
    monkeypatch.setattr(engine, "keep_logits", False)
    engine.forget(draft_costs=None)  # with wide heads, a step with drafts waits for the last
    samplings = [*SAMPLINGS[1:3], Sampling(prompt_logprobs=True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with nothing_compiles(monkeypatch):
            answers = engine.generate(random_prompts([7, 1100, 301], VOCAB), 9, samplings, every=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (len(answers[1].logprobs), len(answers[2].prompt_logprobs)) == (9, 300)


def test_with_an_mtp_head(tmp_path):
    """It shares the model's attention, but has the ordinary mode's products."""
    fields = shape_fields("qwen3.5-4b", 4, mtp_num_hidden_layers=1)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    engine = Engine(tmp_path, "cuda", **SETTINGS | {"speculate": "mtp"})
    Requests(engine, [1, 500, 33, 1200], 20).check_with_drafts(some_hold=False)


def test_it_is_as_close_to_transformers_as_the_ordinary_mode_must_be(folder):
    Case(folder, "auto", deterministic=True).check_a_mixed_batch()
