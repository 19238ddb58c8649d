import sys
from unittest.mock import Mock

import pytest

from headrace.worker.start.warmup import run_worst_case
from tests.checkpoints import tiny_checkpoint
from tests.worker.devices import HAS_GPU
from tests.worker.engine import Engine


@pytest.mark.parametrize("max_running", [1, 4])
@pytest.mark.parametrize("max_model_len", [24, 100])
def test_it_meets_chunks_with_a_history_and_without(
    tmp_path, monkeypatch, max_model_len, max_running
):
    """FlashInfer takes minutes to compile a kernel for each, which no request should wait for."""
    if not HAS_GPU:
        monkeypatch.setitem(sys.modules, "flashinfer", Mock())
    from headrace.worker.backends.cuda.attention import _mostly_reads_histories

    limits = {"max_model_len": max_model_len, "max_running": max_running, "max_batch_tokens": 64}
    engine = Engine(tiny_checkpoint(tmp_path), **limits)
    runner = engine.runner
    has_history = set()

    def prepare(batch, real=engine.attention.prepare):
        runs = slice(batch.decodes, None)
        if not _mostly_reads_histories(batch, runs):  # else Hopper's path takes our kernel
            has_history.update((batch.lengths > batch.counts)[runs].tolist())
        real(batch)

    runner.forward.graphs.clear()
    engine.attention.prepare = prepare
    run_worst_case(runner, max_logprobs=1, longest=max_model_len - 1)
    assert has_history == {False, True}
