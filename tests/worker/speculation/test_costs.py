"""The cost model knows how often decode attention reads a history for a row's drafts."""

import pytest

from headrace.worker.model.specs import AttentionSpec
from headrace.worker.start.speculation import _OWN_READ, _SHARED_READ, share_reread


@pytest.mark.parametrize(
    ("group", "head_dim", "drafts", "reads"),
    [(4, 128, 7, 1), (4, 256, 3, 1), (4, 256, 7, 2), (8, 64, 7, 2), (8, 256, 3, 2), (8, 512, 7, 8)],
)
def test_each_further_read_is_paid_for(group, head_dim, drafts, reads):
    spec = AttentionSpec(heads=2 * group, kv_heads=2, head_dim=head_dim, scale=1, rope=None)
    expected = (reads - 1) * _OWN_READ + (drafts - reads + 1) * _SHARED_READ
    assert drafts * share_reread(spec, drafts) == pytest.approx(expected)
