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
