"""The cost model, against measured steps and decode attention's reads of a history."""

import statistics
from types import SimpleNamespace as Stub

import pytest
import torch

from headrace.wire.drafts import DraftLimits
from headrace.worker.model.seam import Mixers
from headrace.worker.model.specs import AttentionSpec
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.start.speculation import _OWN_READ, _SHARED_READ, estimate_costs, share_reread


def costs_on_a_gpu(layers, weights, key, states, heads, drafts, **of_head):
    """Of a model with these sizes in bytes. `states` has those of each recurrent layer."""
    spec = AttentionSpec(heads=heads[0], kv_heads=heads[1], head_dim=heads[2], scale=1, rope=None)
    layer, drafter = Stub(mixer=Stub(qkv=Stub(weight=None))), Drafter()
    vars(drafter).update(of_head)
    served = Stub(
        device=Stub(torch=torch.device("cuda")),
        decoder=Stub(
            weights=Stub(layers=[layer] * layers, step_bytes=lambda tokens=1: weights),
            mixers=Mixers({spec: Stub(follows_places=True)}),
        ),
        limits=Stub(drafts=DraftLimits((1, 64), (drafts,), 512, has_drafter=True)),
        pools=Stub(
            bytes_read=lambda n: key * n.sum(), states=states, state_traffic_bytes=2 * sum(states)
        ),
    )
    return estimate_costs(served, drafter)


# The sizes belong to the steps below, in which DFlash's upkeep also read its queries' rows.
MTP = {"pass_bytes": 569e6, "pass_layers": 1, "upkeep_bytes": 79e6, "key_bytes": 4096}
DFLASH = {"pass_bytes": 1275e6, "pass_layers": 5, "upkeep_bytes": 223e6, "key_bytes": 20480}
QWEN3_5_4B = costs_on_a_gpu(32, 8411e6, 32768, [2.16e6] * 24, (16, 4, 256), 3, **MTP)
QWEN3_4B = costs_on_a_gpu(36, 8045e6, 147456, [], (32, 8, 128), 7, one_pass=True, **DFLASH)


# Rows, and the length of each. Then a step over a plain one on an H100: with the head's drafts from
# the whole vocabulary, and with 7 n-grams in their place.
WITH_MTP = [
    (1, 576, 1.307, 1.132),
    (1, 8224, 1.364, 1.193),
    (2, 576, 1.262, 1.188),
    (4, 576, 1.387, 1.224),
    (4, 2048, 1.390, 1.218),
    (8, 320, 1.397, 1.236),
    (16, 320, 1.364, 1.424),
    (32, 320, 1.710, None),
]
WITH_DFLASH = [
    (1, 576, 1.294, 1.110),
    (1, 8224, 1.477, 1.282),
    (2, 576, 1.467, 1.258),
    (4, 576, 1.613, 1.365),
    (4, 2048, 1.567, 1.321),
    (8, 320, 1.611, 1.349),
    (16, 320, 1.789, 1.493),
    (32, 320, 1.962, 1.614),
]


@pytest.mark.parametrize(
    ("costs", "drafts", "steps", "close_rows"),
    [(QWEN3_5_4B, 3, WITH_MTP, {1}), (QWEN3_4B, 7, WITH_DFLASH, {1, 16})],
)
def test_steps_that_were_measured_on_an_h100(costs, drafts, steps, close_rows):
    errors = []
    for rows, length, of_head, of_ngrams in steps:
        errors.append(abs(costs.of_step(drafts, [length] * rows) / of_head - 1))
        assert rows not in close_rows or errors[-1] < 0.025
        if of_ngrams:
            errors.append(abs(costs.of_step(7, [length] * rows, lookup=True) / of_ngrams - 1))
    assert max(errors) < 0.085 and statistics.mean(errors) < 0.035


@pytest.mark.parametrize(
    ("group", "head_dim", "drafts", "reads"),
    [(4, 128, 7, 1), (4, 256, 3, 1), (4, 256, 7, 2), (8, 64, 7, 2), (8, 256, 3, 2), (8, 512, 7, 8)],
)
def test_each_further_read_is_paid_for(group, head_dim, drafts, reads):
    spec = AttentionSpec(heads=2 * group, kv_heads=2, head_dim=head_dim, scale=1, rope=None)
    expected = (reads - 1) * _OWN_READ + (drafts - reads + 1) * _SHARED_READ
    assert drafts * share_reread(spec, drafts) == pytest.approx(expected)
