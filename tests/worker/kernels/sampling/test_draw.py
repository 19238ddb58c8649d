import math

import numpy as np
import pytest
import torch

from headrace.wire.plan import NO_TOKEN, NOT_FINITE, Sampling
from headrace.worker.backends.plain import sampling as twin
from headrace.worker.base.draws import FILTERS, WHERE_TO_DRAW, extras_of, how_to_draw
from headrace.worker.kernels.sampling import draw as sampler

UNFILTERED = [Sampling(), Sampling(1.0, seed=0), Sampling(1e-38), Sampling(1e30, seed=2**64 - 1)]
FILTERED = [
    Sampling(),
    Sampling(0.7, top_k=20, top_p=0.9, seed=1),
    Sampling(50.0, top_k=3, seed=2),
    Sampling(2.0, top_p=0.5, seed=3),
    Sampling(1.0, top_p=1e-9, seed=4),
    Sampling(3.0, min_p=0.3, seed=5),
    Sampling(9.0, top_k=700, top_p=0.3, min_p=0.01, seed=6),
]


def both_draw(device, logits, samplings):
    records = (
        WHERE_TO_DRAW.pack(0, row, row % 97) + how_to_draw(each)
        for row, each in enumerate(samplings)
    )
    described = np.stack([np.frombuffer(record, np.int32) for record in records])
    draws, filtered = device.tensor(described), any(extras_of(each) & FILTERS for each in samplings)
    results, kept = [], []
    for draw_tokens in (sampler.draw_tokens, twin.draw_tokens):
        table, out = draws.new_full((len(draws), 97), -1), draws.new_full((len(draws),), -1)
        cutoffs = draw_tokens(logits, draws, filtered, table, out)
        results.append((out.tolist(), table.tolist()))
        if filtered:
            kept.append((cutoffs[:, :1] - logits <= cutoffs[:, 1:]) & logits.isfinite())
    if filtered:  # rounding may move the edge of a nucleus by a token
        assert (kept[0] != kept[1])[out >= 0].sum(dim=1).max() <= 1
    return results


@pytest.mark.parametrize("samplings", [UNFILTERED, FILTERED], ids=["unfiltered", "filtered"])
@pytest.mark.parametrize(
    ("vocab", "copies"), [(5123, 1), pytest.param(151936, 30, marks=pytest.mark.needs_gpu)]
)
def test_draws_the_twins_tokens(device, monkeypatch, samplings, vocab, copies):
    if copies == 1:
        monkeypatch.setattr(sampler, "_SEARCHERS", 1)  # so that each takes several chunks
    logits = 3 * torch.randn(len(samplings) * copies, vocab, device=device.torch)
    logits[:, 5] = -math.inf
    ours, theirs = both_draw(device, logits, samplings * copies)
    assert ours == theirs


def test_ties_go_to_the_lowest_id_and_stay_inside_top_k(device):
    logits = torch.zeros(2, 2051, device=device.torch)
    logits[:, [7, 9, 1030, 2050]] = 1
    ours, theirs = both_draw(device, logits, [Sampling(), Sampling(9.0, top_k=2, seed=8)])
    assert ours == theirs
    assert ours[0][0] == 7


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("sampling", [UNFILTERED[0], UNFILTERED[1], FILTERED[1], FILTERED[3]])
def test_a_row_that_is_not_finite_is_flagged_and_the_table_gets_an_id(device, sampling):
    logits = torch.randn(5, 2051, device=device.torch)
    logits[0], logits[1, 1500], logits[2, 2050], logits[3] = math.nan, math.nan, math.inf, -math.inf
    (tokens, table), theirs = both_draw(device, logits, [sampling] * 5)
    assert (tokens, table) == theirs
    assert tokens[:4] == [*[NOT_FINITE] * 3, NO_TOKEN] and tokens[4] >= 0
    assert [table[row][row] for row in range(5)] == [0, 0, 0, 0, tokens[4]]


def test_the_shortlist_its_edge_and_ties_that_overflow_it(device):
    logits = torch.randn(5, 5123, device=device.torch)
    logits[0, ::70] = 9
    samplings = [Sampling(5.0, top_k=k, top_p=0.6, seed=k) for k in (2, 1, 30, 64, 65)]
    ours, theirs = both_draw(device, logits, samplings)
    assert ours == theirs
