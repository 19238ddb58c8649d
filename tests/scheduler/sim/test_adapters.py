"""The simulation, with adapters that are loaded, replaced and unloaded all along."""

from collections import Counter

import pytest

from headrace.scheduler.kv import keys
from headrace.server.requests.adapter_slots import AdapterSlots
from tests.scheduler.sim.simulation import Simulation

SEEDS = 100


def count_seeds_with_each_case() -> Counter[str]:
    seeds_with: Counter[str] = Counter()
    for seed in range(SEEDS):
        simulation = Simulation(seed, recurrent=seed % 5 == 4)
        simulation.load_rate, simulation.arrival_rate = 0.1, simulation.arrival_rate / 4
        seeds_with.update(simulation.run().keys())
    return seeds_with


def test_a_request_keeps_its_adapter_and_shares_no_others_cache() -> None:
    seeds_with = count_seeds_with_each_case()
    cases = ["hit under an adapter", "unload in an answer", "reload in an answer"]
    cases += ["no slot for an adapter", "preemption", "restored", "accepted"]
    assert [case for case in cases if seeds_with[case] < SEEDS / 20] == []


def key_an_adapter_by_its_slot(patch: pytest.MonkeyPatch) -> None:
    def root_key(request) -> bytes:
        return repr((request.cache_salt, request.adapter and request.adapter.slot)).encode()

    patch.setattr(keys, "_root_key", root_key)


def refill_a_slot_that_is_in_use(patch: pytest.MonkeyPatch) -> None:
    slot_for = AdapterSlots.slot_for
    patch.setattr(AdapterSlots, "slot_for", lambda self, name, _: slot_for(self, name, set()))


@pytest.mark.parametrize("plant", [key_an_adapter_by_its_slot, refill_a_slot_that_is_in_use])
def test_a_planted_fault_is_caught(plant, monkeypatch: pytest.MonkeyPatch) -> None:
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"not its own|not that of|changes midway|a wrong"):
        count_seeds_with_each_case()
