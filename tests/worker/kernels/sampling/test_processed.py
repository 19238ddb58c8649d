"""Processed logprobs from the kernels, against their twins and beside rows that do not ask."""

import math

import pytest
import torch
from msgspec.structs import replace

from headrace.wire.plan import Sampling
from headrace.worker.backends.plain import sampling as twin
from headrace.worker.kernels.sampling.logprobs import logprobs
from tests.worker.kernels.sampling.test_extras import VOCABS, seated

SAMPLINGS = [
    Sampling(),
    Sampling(0.7, seed=1),
    Sampling(2.0, top_k=3, seed=2),
    Sampling(1.3, top_k=100, top_p=0.8, seed=3),
    Sampling(0.5, min_p=0.1, seed=4),
]


@pytest.mark.parametrize("vocab", VOCABS)
def test_processed_logprobs(device, vocab):
    asking = [replace(each, logprobs=5, processed_logprobs=True) for each in SAMPLINGS]
    rows = [*asking, Sampling(0.5, top_k=3, logprobs=5)]
    tables, draws, logits = seated(device, vocab, [(each, 1, 9) for each in rows])
    scores = logits + torch.randn_like(logits)
    scores[:, 64:300] = -math.inf
    drawn, (ours, theirs, own) = draws.new_empty(len(draws)), logits.new_zeros(3, len(draws), 6, 2)
    cutoffs = twin.draw_tokens(scores, draws, True, tables.tokens, drawn)
    for report, out in [(logprobs, ours), (twin.logprobs, theirs)]:
        report(logits, draws, tables.settings, drawn, out, scores, cutoffs)
    for each in (ours, theirs):
        each[..., 1].masked_fill_(each[..., 0] == -math.inf, 0)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert ours[2, 1:, 0].isfinite().tolist() == [True] * 3 + [False] * 2
    assert float(ours[2, 1:, 0].exp().sum()) == pytest.approx(1)

    # The bits of a row that does not filter, or does not ask, owe nothing to those that do.
    logprobs(logits[:2], draws[:2], tables.settings, drawn, own, scores[:2])
    logprobs(logits[5:6].clone(), draws[5:6], tables.settings, drawn[5:6].clone(), own[5:6])
    assert own[[0, 1, 5]].equal(ours[[0, 1, 5]])
