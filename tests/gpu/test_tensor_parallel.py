"""As much of tensor parallelism as one GPU can show."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import distributed

from headrace.wire.plan import Sampling
from headrace.worker.backends.parallel.group import join_ranks
from headrace.worker.backends.parallel.ops import ParallelOps
from tests.gpu.cases import SETTINGS, VOCAB, Case
from tests.worker.engine import random_prompts, relative_error
from tests.worker.ranks import TwoRanks

pytestmark = pytest.mark.needs_gpu


def test_two_ranks_that_share_the_card(folder):
    case, prompts = Case(folder, "auto"), random_prompts([5, 700, 33, 1200], VOCAB)
    samplings = [Sampling(presence_penalty=-1, frequency_penalty=-1), *[Sampling()] * 3]
    alone = case.engine.generate(prompts, 30, samplings)
    settings = SETTINGS | {"share_gpu": True, "speculate": "ngram"}
    with TwoRanks() as ranks:
        (first, load, _), (second, _, _) = ranks.generate(
            folder, prompts, 30, samplings, **settings
        )
    assert [each.tokens for each in first] == [each.tokens for each in second]
    assert load.accepted_tokens > 0
    for ours, theirs in zip(first, alone, strict=True):
        ours.logits = [torch.from_numpy(row) for row in ours.logits]
        for step in range(30):
            assert relative_error(ours.logits[step], theirs.logits[step]) < 0.03
            if ours.tokens[step] != theirs.tokens[step]:
                break  # a near-tie, as `check` shows
    case.check(prompts[:1], first[:1], greedy=False)
    case.check(prompts[1:], first[1:])


def test_nccl_inside_the_graphs(folder, tmp_path, monkeypatch):
    """In a group of one, since NCCL refuses two ranks on a card."""
    case = Case(folder, "auto")
    engine, runner, captured = case.engine, case.engine.runner, []
    join_ranks(str(tmp_path / "meeting"), 0, engine.settings, runner.forward.device)
    # A group of one skips a sum, but launches a kernel for a mean.
    averaging = partial(distributed.all_reduce, op=distributed.ReduceOp.AVG)
    for name, real in [("all_reduce", averaging), ("all_gather", distributed.all_gather)]:

        def watched(*arguments, collective=real):
            captured.append(torch.cuda.is_current_stream_capturing())
            collective(*arguments)

        monkeypatch.setattr(distributed, name, watched)
    try:
        assert distributed.get_backend() == "nccl"
        runner.forward.decoder = replace(
            runner.forward.decoder, ops=ParallelOps(runner.forward.decoder.ops)
        )
        runner.forward.capture_all()
        for rows in runner.forward.graphs.row_sizes:
            runner.sampler.capture(rows)
        assert any(captured)
        prompts = random_prompts([5, 700, 33], VOCAB)
        case.check(prompts, answers := engine.generate(prompts, 20, every=3))

        captured.clear()
        engine.keep_logits = False
        engine.forget()
        replayed = engine.generate(prompts, 20, every=3)
        assert not captured and [each.tokens for each in replayed] == [a.tokens for a in answers]
    finally:
        runner.forward.device.synchronize()
        runner.forward.graphs.clear()
        distributed.destroy_process_group()
