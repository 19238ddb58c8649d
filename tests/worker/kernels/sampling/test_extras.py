"""Masks, biases, penalties and logprobs against their twins, where only some rows ask."""

import math
from array import array

import pytest
import torch

from headrace.wire.plan import MAX_LOGIT_BIASES, Join, Plan, Sampling
from headrace.worker.backends.plain import sampling as twin
from headrace.worker.base.batch import Limits
from headrace.worker.kernels.sampling.logprobs import logprobs
from headrace.worker.kernels.sampling.masks import mask_tokens
from headrace.worker.kernels.sampling.penalties import penalize
from headrace.worker.step.tables import Tables

VOCABS = [2051, pytest.param(151936, marks=pytest.mark.needs_gpu)]


def seated(device, vocab, rows):
    """`rows` have a sampling, a prompt's length and a whole length. One draw is padding."""
    limits = Limits(max_model_len=5000, max_running=len(rows), max_batch_tokens=8, block_size=16)
    tables, joins = Tables(device, limits), []
    for row, (sampling, prompt_len, _) in enumerate(rows):
        tokens = torch.randint(vocab, [5000]) // torch.randint(1, 99, [5000])  # many repeat
        joins.append(Join(row, array("i", tokens.tolist()).tobytes(), prompt_len, sampling, [[]]))
    # What a row's last request asked for must not outlast it.
    stale = Sampling(repetition_penalty=9, logprobs=3, logit_bias=((4, 9.0),))
    tables.apply(Plan([Join(row, bytes(4), 1, stale, [[]]) for row in (0, 1)]))
    tables.apply(Plan(joins))
    count, starts = len(rows), [length - 1 for _, _, length in rows]
    plan = Plan(rows=[*range(count)], starts=starts, counts=[1] * count, samples=[True] * count)
    logits = 3 * torch.randn(count + 1, vocab, device=device.torch)
    return tables, device.tensor(tables.draws(plan, count + 1)), logits


@pytest.mark.parametrize("vocab", VOCABS)
def test_penalties(device, vocab):
    every = Sampling(repetition_penalty=0.5, presence_penalty=1, frequency_penalty=-0.25)
    banning = Sampling(repetition_penalty=2, min_tokens=3, stop_ids=(0, 1, vocab - 1))
    rows = [(Sampling(), 5, 50), (Sampling(repetition_penalty=1.3), 1, 1), (every, 700, 4999)]
    rows += [(banning, 600, 602), (banning, 600, 603), (Sampling(repetition_penalty=1e-300), 9, 30)]
    tables, draws, logits = seated(device, vocab, rows)
    logits[2, tables.tokens[2, :2]] = math.nan
    ours, theirs = logits.clone(), logits.clone()
    penalize(ours, draws, tables.settings, tables.tokens)
    twin.penalize(theirs, draws, tables.settings, tables.tokens)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-5, equal_nan=True)
    assert (ours != logits).any(dim=1).tolist() == [False, *[True] * 5, False]
    assert ours.isinf().sum(dim=1).tolist() == [0, 0, 0, 3, 0, 0, 0]


@pytest.mark.parametrize("vocab", VOCABS)
def test_biases_come_before_penalties_and_lift_no_ban(device, vocab):
    ids = torch.randperm(vocab)[:MAX_LOGIT_BIASES].tolist()
    most = tuple(zip(ids, torch.linspace(-100, 100, len(ids)).tolist(), strict=True))
    few = ((vocab - 1, 50.0), (0, 100.0), (1, -7.5))
    banning = Sampling(logit_bias=few, repetition_penalty=2, min_tokens=9, stop_ids=(vocab - 1,))
    rows = [(Sampling(), 5, 9), (Sampling(logit_bias=most), 5, 9), (banning, 5, 9)]
    tables, draws, logits = seated(device, vocab, rows)
    tables.tokens[2, :9] = 0
    ours, theirs = logits.clone(), logits.clone()
    penalize(ours, draws, tables.settings, tables.tokens)
    twin.penalize(theirs, draws, tables.settings, tables.tokens)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-5)
    assert (ours != logits).sum(dim=1).tolist() == [0, MAX_LOGIT_BIASES, 3, 0]
    first, second = logits[2, :2].tolist()
    assert ours[2, [0, 1, -1]].tolist() == pytest.approx([first / 2 + 50, second - 7.5, -math.inf])


@pytest.mark.parametrize("vocab", [4131, *VOCABS[1:]])
def test_masks(device, vocab):
    logits = torch.randn(5, vocab, device=device.torch)
    masks = torch.randint(-(2**31), 2**31, (4, (vocab + 31) // 32), device=device.torch).int()
    masks[1:] = 0
    masks[2], masks[3, 1] = -1, -(2**31)
    masks[3, -1] = masks.new_ones(()) << (vocab - 1) % 32
    mask_of_draw = masks.new_tensor([3, -1, 0, 2, 1])
    ours, theirs = logits.clone(), logits.clone()
    mask_tokens(ours, masks, mask_of_draw)
    twin.mask_tokens(theirs, masks, mask_of_draw)
    assert torch.equal(ours, theirs) and torch.equal(ours[[1, 3]], logits[[1, 3]])
    assert ours[0].isfinite().nonzero().flatten().tolist() == [63, vocab - 1]
    assert 0.4 < ours[2].isinf().float().mean() < 0.6 and ours[4].isinf().all()


@pytest.mark.parametrize("vocab", VOCABS)
def test_logprobs(device, vocab):
    tops = [None, 0, 5, 20, 6]
    tables, draws, logits = seated(device, vocab, [(Sampling(logprobs=n), 1, 9) for n in tops])
    logits[3, 64:80] += 20  # most of the likeliest are in one piece
    logits[4, ties := [3, 5, 64, 1030, vocab - 1]] = 40
    drawn = draws.new_tensor([1, vocab - 1, 7, 0, 5, 0])
    ours, theirs = logits.new_full((2, 6, 21, 2), 7.0)
    logprobs(logits, draws, tables.settings, drawn, ours)
    twin.logprobs(logits, draws, tables.settings, drawn, theirs)
    assert ours[4, 1:6, 1].tolist() == ties == sorted(theirs[4, 1:6, 1].tolist())
    theirs[4, 1:6, 1] = ours[4, 1:6, 1]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert (ours[[0, 5]] == 7).all() and (ours[1, 1:] == 7).all()
