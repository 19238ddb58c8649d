import random

import numpy as np

from headrace.worker.base.batch import Batch, Kind, offsets
from headrace.worker.kernels.attention import work


def decoding(lengths, slack=0):
    lengths = np.array(lengths, np.int32)
    at = offsets(-(-lengths // 16))
    ones, blocks = np.ones_like(lengths), np.arange(at[-1], dtype=np.int32)
    return Batch(Kind.DECODE, len(ones), ones, lengths, at, blocks, ones, slack=slack)


def test_plain_python_plans_the_same_work_as_numpy(monkeypatch):
    draw = random.Random(0)
    for _ in range(300):
        runs, longest = draw.randint(0, 32), draw.choice([40, 700, 40_000])
        lengths = [draw.randint(8, longest) for _ in range(runs)]
        batch = decoding(lengths, np.array(draw.choices(range(8), k=runs), np.int32))
        items, least = draw.choice([1, 16, 44, 264]), draw.choice([16, 64, 128])
        plans, window = [], draw.choice([None, 20, 128, 4096])
        for few in (1000, -1):
            monkeypatch.setattr(work, "_FEW_ITEMS", few)
            plan = work.plan_decodes(batch, items, least, 16, 16, window)
            plans.append([(each.dtype, each.tolist()) for each in plan])
        assert plans[0] == plans[1]


def part_sizes(lengths, items):
    own, _ = work.plan_decodes(decoding(lengths), items, 64, 16, 16, None)
    table = own[1 : 1 + own[0] * work.DECODE_ITEM_FIELDS].reshape(own[0], -1)
    return table[:, 4] - table[:, 3]


def test_no_part_of_a_long_run_keeps_the_card_waiting():
    draw = random.Random(0)
    for runs, items in [(6, 16), (15, 16), (24, 32), (90, 32)] * 20:
        lengths = [8000, *(200 + int(draw.lognormvariate(6, 1)) for _ in range(runs - 1))]
        sizes = part_sizes(lengths, items)
        assert sizes.sum() == sum(lengths) and len(sizes) <= items + runs
        few = runs <= work.FEW_RUNS
        assert sizes.max() <= (1.25 if few else 1) * sum(lengths) / items + 2 * work.TILE
        if few and len(sizes) > items:
            assert sizes[0] == sizes[:items].min(), "its block has a second item"
        else:
            assert [*sizes] == sorted(sizes, reverse=True)


def test_like_runs_fill_one_wave():
    for runs in range(1, 17):
        assert len(part_sizes(range(2000, 2000 + runs), 16)) == 16
    assert len(part_sizes([2000] * 6 + [1] * 2, 16)) == 16
    for runs in (20, 32, 64, 256):
        assert len(part_sizes(range(2000, 2000 + runs), 32)) == max(32, runs)
