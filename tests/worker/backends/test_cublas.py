from types import SimpleNamespace as Stub

import pytest
import torch

from headrace.worker.backends.cuda import cublas
from headrace.worker.loading.config import read_spec


@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [(64, []), (100, [100, 84, 68]), (160, [160, 144]), (10**6, range(8192, 128, -16))],
)
def test_sizes_without_a_graph_are_tried(tiny_folder, monkeypatch, tokens, sizes):
    spec, tried = read_spec(tiny_folder), []
    monkeypatch.setattr(cublas, "linear", lambda x, *_: tried.append(x.shape))
    device = Stub(torch="cpu", graphed_prefill_sizes=(64, 128))
    cublas.load_cublas_kernels(spec, torch.bfloat16, device, tokens)
    inputs = [each.inputs for each in spec.distinct_products if each.name in ("out", "down")]
    assert tried == [(size, width) for width in inputs for size in sizes]
