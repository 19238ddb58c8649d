"""`--deterministic` on the CPU, through the real scheduler and runner."""

import pytest
import torch
from torch.nn import functional as F

from headrace.wire.errors import StartupError
from headrace.worker.backends.plain.deterministic import DeterministicOps
from headrace.worker.model.weights import Linear
from tests.checkpoints import tiny_checkpoint, tiny_variant
from tests.worker.engine import Engine, relative_error
from tests.worker.invariance import Requests

# No size fills whole vectors, and with so few tokens some drafts are right.
ODD = {"vocab_size": 13, "eos_token_id": None, "hidden_size": 72, "intermediate_size": 100}
SETTINGS = {"max_running": 4, "kv_blocks": 40, "block_size": 8, "max_model_len": 100}
SETTINGS |= {"max_batch_tokens": 64, "keep_logits": True, "max_logprobs": 2}
LENGTHS = [1, 7, 30, 16]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), **ODD)


@pytest.fixture(scope="module")
def requests(folder):
    options = {"speculate": "ngram", "kv_offload_gib": 0.001}
    return Requests(Engine(folder, deterministic=True, **SETTINGS | options), LENGTHS, 12)


def test_in_a_batch_and_at_any_border(requests):
    requests.check_together()
    requests.check_together(every=2, max_batch_tokens=7)


def test_cached_restored_and_preempted(requests):
    requests.check_cached()
    requests.check_restored(kv_blocks=9)
    requests.check_preempted(kv_blocks=9)


def test_with_drafts(requests):
    requests.check_with_drafts()


def test_scores_are_the_logprobs_of_the_answer(requests):
    requests.check_scores()
    requests.check_scores(max_batch_tokens=5)


def test_the_ordinary_mode_is_close_and_fails_these_checks(folder, requests):
    ordinary = Requests(Engine(folder, **SETTINGS), LENGTHS, 12)
    assert_close(requests, ordinary, 1e-5)
    for check in (ordinary.check_together, ordinary.check_scores):
        with pytest.raises(AssertionError):
            check()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4-moe", {}),
        ("qwen3-next", {}),
        ("gpt-oss", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
    ],
)
def test_other_layers_and_formats(tmp_path, name, options):
    folder = tiny_variant(tmp_path, name, **ODD)
    requests = Requests(Engine(folder, deterministic=True, **SETTINGS | options), [26, 3], 3)
    requests.check_together(every=1, max_batch_tokens=7)
    requests.check_scores()
    if not options:
        assert_close(requests, Requests(Engine(folder, **SETTINGS), [26, 3], 3), 1e-4)


def assert_close(requests, ordinary, tolerance):
    for ours, theirs in zip(requests.alone, ordinary.alone, strict=True):
        assert relative_error(torch.stack(ours.logits), torch.stack(theirs.logits)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_blas_that_treats_rows_unequally_gets_one_at_a_time(monkeypatch, caplog, dtype):
    def last_row_otherwise(x, weight):
        terms = x.float()[:, None] * weight.float()
        terms[-1] = terms[-1].flip(1).roll(7, 1)
        return sum(terms.unbind(2)).to(dtype)

    monkeypatch.setattr(F, "linear", last_row_otherwise)
    out, weight = torch.zeros(16, 8, dtype=dtype), torch.randn(8, 200).to(dtype)
    DeterministicOps().linear_add(torch.randn(200).repeat(16, 1).to(dtype), Linear(weight), out)
    assert (out == out[0]).all() and "one token at a time" in caplog.text


def test_several_ranks_are_refused(folder):
    with pytest.raises(StartupError, match="--deterministic does not work with --tensor-parallel"):
        Engine(folder, deterministic=True, tensor_parallel=2)
