"""What `--deterministic` takes on a GPU, and what it refuses. No kernel is compiled."""

import json
from unittest.mock import Mock

import pytest
import torch

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.deterministic import uncovered_part
from headrace.worker.loading.config import read_spec
from tests.bench.shapes import LARGE_SHAPES, shape_fields
from tests.worker.kernels.test_portable import LIMITS, importable  # noqa: F401


def spec_of(folder, shape, **fields):
    (folder / "config.json").write_text(json.dumps(shape_fields(shape, **fields)))
    return read_spec(folder)


def card(capability=(9, 0)):
    mock = Mock(capability=capability, sm_count=132)
    mock.name = "an A100"
    return mock


def test_of_the_large_shapes_only_those_in_fp8_are_left_out(tmp_path):
    left = [
        name for name in LARGE_SHAPES if uncovered_part(spec_of(tmp_path, name), LIMITS, card())
    ]
    assert left == [name for name in LARGE_SHAPES if name.endswith("-fp8")]


@pytest.mark.usefixtures("importable")
@pytest.mark.parametrize(
    ("shape", "fields", "options", "cause"),
    [
        ("qwen3-30b-a3b", {}, {"device": card((8, 0))}, "an A100, since it needs a Hopper card"),
        ("qwen3-30b-a3b", {}, {"kernels": "general"}, "--kernels general"),
        ("qwen3-30b-a3b", {}, {"dtype": torch.float16}, "float16 .* --dtype bfloat16"),
        ("qwen3-30b-a3b-fp8", {}, {}, "fp8.* weights"),
        ("qwen3-30b-a3b", {"hidden_size": 2080}, {}, r"a matrix of 5120 by 2080 \(qkv\)"),
        ("qwen3-30b-a3b", {"moe_intermediate_size": 100}, {}, "128 experts of 100 by 2048"),
        ("qwen3-30b-a3b", {"head_dim": 80}, {}, "32 heads of 80"),
        ("qwen3.5-4b", {"linear_key_head_dim": 64}, {}, "recurrent heads of 64 by 128"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, shape, fields, options, cause):
    from headrace.worker.backends.cuda.assembly import Assembly

    options = {"device": card(), "dtype": torch.bfloat16, "deterministic": True} | options
    with pytest.raises(StartupError, match=f"--deterministic does not work with {cause}"):
        Assembly(spec_of(tmp_path, shape, **fields), LIMITS, **options).backend()
