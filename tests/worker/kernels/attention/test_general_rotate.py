import pytest
import torch

from headrace.worker.backends.plain.attention import rotate_and_store
from headrace.worker.base.packed import FP8_MAX, to_fp8
from headrace.worker.kernels.attention import general_rotate
from headrace.worker.model.rope import Rope, rope_table
from tests.worker.kernels.twins import (
    assert_rows_close,
    random,
    random_norm,
)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turned", "qk_norm", "v_norm"),
    [
        (32, 8, 128, 128, True, False),
        (9, 3, 96, 96, True, True),
        (7, 1, 64, 64, False, False),
        (6, 2, 128, 96, False, False),
        (4, 2, 512, 64, True, True),
    ],
)
def test_rotate_and_store(device, heads, kv_heads, dim, turned, qk_norm, v_norm):
    rope = Rope(rope_type="default", rope_theta=1e4, original_max_position_embeddings=99)
    angles = rope_table(rope, turned, 99, device.torch)
    norms = (random_norm(device, dim), random_norm(device, dim)) if qk_norm else None
    places = torch.tensor([[0, 98, 63], [0, 0, 16], [0, 7, 17]], device=device.torch).int()
    qkv, kv = (
        random(device, 3, (heads + 2 * kv_heads) * dim),
        random(device, 4, 2, kv_heads, 16, dim),
    )
    expected_kv, without_queries = kv.float(), kv.clone()
    keys_and_values = qkv.clone()[:, heads * dim :]
    general_rotate.rotate_and_store(keys_and_values, norms, angles, places, without_queries, v_norm)
    expected = rotate_and_store(qkv.float(), norms, angles, places, expected_kv, v_norm)
    assert_rows_close(
        general_rotate.rotate_and_store(qkv, norms, angles, places, kv, v_norm), expected
    )
    assert_rows_close(kv, expected_kv)
    assert_rows_close(without_queries, expected_kv)
    assert torch.equal(qkv[0].view(-1, dim)[heads:], kv[3, :, :, 15].flatten(0, 1))


def test_an_fp8_pool_saturates(device):
    angles = torch.tensor([[1.0] * 32 + [0.0] * 32], device=device.torch)
    places = torch.tensor([[0, 0, 21]], device=device.torch).int()
    qkv, (kv, expected) = (
        random(device, 1, 6 * 64, scale=400),
        to_fp8(random(device, 2, 2, 2, 2, 16, 64)),
    )
    expected.copy_(kv)
    rotate_and_store(qkv, None, angles, places, expected)
    general_rotate.rotate_and_store(qkv, None, angles, places, kv)
    assert torch.equal(kv.float(), expected.float())
    assert kv.float().abs().max() == FP8_MAX
    assert torch.equal(qkv.view(3, 2, 64)[1:].float(), kv[1, :, :, 5].float())

    general_rotate.rotate_and_store(qkv.fill_(torch.nan), None, angles, places, kv)
    assert qkv.isnan().all() and kv[1, :, :, 5].float().isnan().all()
