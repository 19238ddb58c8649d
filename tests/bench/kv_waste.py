"""The share of the held KV that stores no token, with the real scheduler under P's lengths.

python -m tests.bench.kv_waste
"""

import random

from headrace.bench.workloads import WORKLOADS
from headrace.scheduler.core import Scheduler
from tests.scheduler.driving import answer, capacity, submit

REQUESTS = 1000
POOL_TOKENS = 1 << 19
P = WORKLOADS["P"]


def waste(streams, block_size):
    """The mean over all steps. Each stream sends its next request as its last one ends."""
    sizes = {"max_model_len": P.longest_sequence, "max_running": streams, "max_batch_tokens": 8192}
    limits = capacity(POOL_TOKENS // block_size, block_size=block_size, **sizes)
    scheduler, rng = Scheduler(limits, prefix_cache=False), random.Random(0)
    held = stored = 0
    open_requests = sent = 0
    while sent < REQUESTS:
        for _ in range(streams - open_requests):
            prompt = [1] * P.prompt_spread.draw(P.prompt_tokens, rng)
            scheduler.add(submit(sent, prompt, P.output_spread.draw(P.output_tokens, rng)))
            sent += 1
        plan = scheduler.plan()
        runs = zip(plan.rows, plan.starts, plan.counts, strict=True)
        lengths = {row: start + count for row, start, count in runs}  # every row has a run
        assert len(lengths) == scheduler.load().running
        held += scheduler.load().kv_usage * POOL_TOKENS
        stored += sum(lengths.values())
        open_requests = streams - len(scheduler.commit(answer(plan)).ended)
    return 1 - stored / held


if __name__ == "__main__":
    for size in (8, 16, 32):
        shares = (f"{count} streams {waste(count, size):.2%}" for count in (8, 16, 32))
        print(f"blocks of {size}:", ", ".join(shares))
