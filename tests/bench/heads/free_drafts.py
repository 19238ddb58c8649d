"""The real worker, but drafts cost nothing and n-grams are not offered: each step has them all."""

import runpy

from headrace.wire.drafts import DraftCosts
from headrace.worker.start import speculation

if __name__ == "__main__":
    speculation.estimate_costs = lambda *_, **__: DraftCosts(0, 0, 0, 0)
    runpy.run_module("headrace.worker", run_name="__main__")
