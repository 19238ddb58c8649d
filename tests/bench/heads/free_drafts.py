"""The real worker, but it says that drafts cost nothing, so every step has as many as it can."""

import runpy

from headrace.wire.plan import DraftCosts
from headrace.worker.start import speculation

if __name__ == "__main__":
    assert speculation.estimate_costs
    speculation.estimate_costs = lambda *_, **__: DraftCosts(0, 0, 0, 0)
    runpy.run_module("headrace.worker", run_name="__main__")
