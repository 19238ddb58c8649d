"""`--deterministic` through the real scheduler and runner, at real widths cut to a few layers."""

import json

import pytest

from tests.bench.shapes import SHAPES, SIZES, shape_fields
from tests.gpu.cases import Case
from tests.worker.engine import Engine
from tests.worker.invariance import Requests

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


def test_it_is_as_close_to_transformers_as_the_ordinary_mode_must_be(folder):
    Case(folder, "auto", deterministic=True).check_a_mixed_batch()
