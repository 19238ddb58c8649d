"""A draft head's logits on a GPU: a 4-bit product, and then the exact rows of the likeliest."""

from dataclasses import replace

import pytest
import torch

from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.packed import Packing, round_to_nearest
from headrace.worker.kernels.gemm.matvec import Matvec, default_schedule
from headrace.worker.kernels.gemm.rescore import rescore
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import RESCORED, Linear, Norm, RoundedHead
from tests.worker.kernels.twins import poison, random

FULL = [(248320, 2560, 1), (98304, 2560, 16), (151936, 2560, 7)]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("vocab", "size", "tokens"),
    [(600, 64, 2), *(pytest.param(*each, marks=pytest.mark.needs_gpu) for each in FULL)],
)
def test_the_likeliest_are_exact(device, vocab, size, tokens):
    exact, x = random(device, vocab + 8, size, scale=size**-0.5), random(device, tokens, size)
    norm, packing = Norm(random(device, size), 1e-6), Packing(4, min(size, 128))
    rounded = round_to_nearest(exact[:vocab], packing)
    head = RoundedHead(rounded.packed(), scale=1.5, cap=9.0, exact=exact)
    product = Product("head", Epilogue.LOGITS, vocab, size, 1e-6, False, packing, 1.5, cap=9.0)
    most = 8 if tokens <= 8 else 16
    matvec = Matvec(product, most, default_schedule(product, most), getattr(device, "sm_count", 3))
    rough = matvec(x, norm, head, poison(device, tokens, vocab, dtype=torch.float32))
    logits = rescore(rough.clone(), x, norm, head)

    twin = PlainOps().logits(x.float(), norm, replace(head, weight=rounded.dense()))
    whole = PlainOps().logits(x.float(), norm, Linear(exact[:vocab].float(), scale=1.5, cap=9.0))
    changed = logits != rough
    assert changed.sum(dim=1).tolist() == pytest.approx([RESCORED] * tokens, abs=2)
    torch.testing.assert_close(logits[changed], whole[changed], atol=1e-4, rtol=0)
    assert torch.equal(logits.argmax(dim=1), whole.argmax(dim=1))
    assert (logits - twin).abs().mean() < 0.1 * (logits - whole).abs().mean()
