"""KV blocks in the host's memory, and the copies to and from there, which run beside the steps."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from headrace.wire.errors import StartupError
from headrace.wire.plan import Plan, Transfer
from headrace.wire.settings import EngineSettings
from headrace.worker.base.device import Device, Mark
from headrace.worker.step.pools import Pools

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_offload(settings: EngineSettings) -> None:
    """Checks the memory of all ranks together, before any has taken its share."""
    if not settings.prefix_cache:
        raise StartupError("--kv-offload-gib extends the prefix cache: drop --no-prefix-cache")
    room = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there may be no limit
        room = min(room, int(_CONTAINER_LIMIT.read_text()))
    if settings.kv_offload_gib > room / 2**30:
        raise StartupError(
            f"--kv-offload-gib {settings.kv_offload_gib:g}: "
            f"the host or the container has only {room / 2**30:.1f} GiB"
        )


class HostPool:
    def __init__(self, device: Device, pools: Pools, sizes: list[int]) -> None:
        """`sizes` has each cache's number of host blocks, and then any of states."""
        self._device = device
        self._pairs = []
        for cache, size in enumerate(sizes):
            for pool in [*pools.by_cache, [pools.states]][cache]:
                blocks = pool.flatten(2).view(torch.uint8).transpose(0, 1)
                self._pairs.append((cache, blocks, device.host_bytes((size, *blocks.shape[1:]))))
        # Queuing a long history's copies takes longer than a step.
        self._copier = ThreadPoolExecutor(1)
        self._copies: dict[int, Future[Mark]] = {}  # by transfer group, while it may be running
        self._started = self._done = 0

    @contextmanager
    def around_runs(self, plan: Plan) -> Iterator[None]:
        """Queues the plan's copies after its launches, unless those must wait for the copies."""
        earlier_plans, needs_own = self._device.mark(), plan.after_transfers > self._started
        if needs_own:
            self._start(plan.transfers, earlier_plans)
        if needed := self._copies.get(plan.after_transfers):
            needed.result().wait()
        yield
        if plan.transfers and not needs_own:
            self._start(plan.transfers, earlier_plans)

    def transfers_done(self) -> int:
        while (due := self._copies.get(self._done + 1)) and due.done() and due.result().query():
            self._done += 1
            del self._copies[self._done]
        return self._done

    def finish(self) -> None:
        """Waits for every transfer."""
        for copies in self._copies.values():
            copies.result().synchronize()

    def _start(self, transfers: list[Transfer], earlier_plans: Mark) -> None:
        self._started += 1
        self._copies[self._started] = self._copier.submit(self._queue, transfers, earlier_plans)

    def _queue(self, transfers: list[Transfer], earlier_plans: Mark) -> Mark:
        with self._device.aside():
            earlier_plans.wait()
            for cache, blocks, host_blocks in self._pairs:
                own = [each for each in transfers if each.cache == cache]
                self._device.transfer(own, blocks, host_blocks)
            return self._device.mark()
