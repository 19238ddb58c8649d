"""Sleep and wake on the CPU, whose regions lose their content as a GPU's do."""

import pytest
import torch

from headrace.wire.errors import NoRoom
from headrace.wire.weights import FillWeights, Folder, Sleep, Wake
from headrace.worker.backends.plain import memory
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.step import sleep
from tests.checkpoints import tiny_variant
from tests.worker.engine import Engine
from tests.worker.updating import addresses, command

PROMPTS = [[1, 2, 3], [4] * 20]
SETTINGS = {"kv_blocks": 8, "max_running": 2, "max_batch_tokens": 32, "max_model_len": 64}


@pytest.fixture
def mapped(monkeypatch):
    """The regions that have memory. It comes back full of garbage."""
    regions, real_map, real_unmap = set(), memory.CpuRegion.map, memory.CpuRegion.unmap

    def map(region):
        assert region not in regions
        real_map(region)
        regions.add(region)
        region.bytes.fill_(0xFF)

    monkeypatch.setattr(memory.CpuRegion, "map", map)
    monkeypatch.setattr(
        memory.CpuRegion, "unmap", lambda each: (regions.remove(each), real_unmap(each))
    )
    monkeypatch.setattr(sleep, "_REGION_BYTES", 100_000)
    return regions


def test_a_hybrid_wakes_as_it_was_with_empty_pools(tmp_path, mapped):
    engine = Engine(tiny_variant(tmp_path, "qwen3.5-moe"), admin=True, **SETTINGS)
    forward, expected = engine.runner.forward, engine.generate(PROMPTS, 8)
    pools = [*engine.pools, forward.pools.states]
    everything = [forward.decoder.weights, pools]
    before = addresses(everything)
    for order in (Sleep(), Sleep()):
        command(engine, order)
    assert not mapped and not any(each.any() for each in sleep.tensors_in(everything).values())
    for order in (Wake(), Wake()):
        command(engine, order)
    assert not any(each.any() for each in pools)
    assert addresses(everything) == before and engine.generate(PROMPTS, 8) == expected


def test_discarded_weights_come_back_before_the_pools(tiny_folder, mapped):
    engine = Engine(tiny_folder, admin=True, speculate=str(tiny_folder), **SETTINGS)
    expected = engine.generate(PROMPTS, 8)
    awake, weights = len(mapped), engine.runner.forward.decoder.weights
    for order in (Sleep(), Sleep(keep_weights=False), Wake()):
        command(engine, order)
    assert not any(each.any() for each in sleep.tensors_in(weights).values())
    for order in (Sleep(keep_weights=False), FillWeights(Folder(str(tiny_folder)))):
        command(engine, order)
    assert len(mapped) == awake - 2  # the two models' pools
    for order in (Sleep(), Wake()):
        command(engine, order)
    assert engine.generate(PROMPTS, 8) == expected


@pytest.mark.parametrize("wake", [sleep.Sleeper.wake, sleep.Sleeper.wake_for_update])
def test_a_drafters_own_weights_are_always_kept(mapped, wake):
    shared, own = torch.ones(10), torch.ones(10)
    sleeper = sleep.Sleeper(CpuDevice(), [shared], [shared, own])
    sleeper.sleep(keep_weights=False)
    assert not own.any()
    wake(sleeper)
    assert own.equal(torch.ones(10)) and not shared.any()


def test_without_memory_it_stays_as_it_is(mapped, monkeypatch):
    weight = torch.arange(1000.0)
    sleeper = sleep.Sleeper(CpuDevice(), [weight], ())
    sleeper.zeros((1 << 20,), torch.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(sleep, "host_room", lambda: 100)
        with pytest.raises(NoRoom, match="host's memory to sleep in"):
            sleeper.sleep(keep_weights=True)
    assert len(mapped) == 2
    sleeper.sleep(keep_weights=True)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "host_room", lambda: 10_000)  # enough for the weights alone
        with pytest.raises(NoRoom, match="stays asleep"):
            sleeper.wake()
    assert not mapped
    sleeper.wake()
    assert weight.equal(torch.arange(1000.0))
