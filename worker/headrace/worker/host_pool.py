"""KV blocks in the host's memory, and the copies to and from there, which run beside the steps."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.plan import RESERVED_BLOCK, Plan, Transfer
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.seam import Device, Mark

# A block is scattered over the layers, so it passes through a buffer on the device. A larger one
# would keep a step's own small copies waiting for longer.
_STAGING_BYTES = 32 << 20
_WORD = torch.complex128  # the widest that indexing moves at once
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_offload(settings: EngineSettings) -> None:
    """For all ranks together, before any has taken its share."""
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
    def __init__(self, device: Device, kv_pool: Tensor, settings: EngineSettings) -> None:
        asked, block = int(settings.kv_offload_gib * 2**30), _by_block(kv_pool)[0]
        self.size = asked // settings.tensor_parallel // block.nbytes
        if not self.size:
            raise StartupError(f"--kv-offload-gib {settings.kv_offload_gib:g} holds no KV block")
        self._device = device
        self._slots = device.host_tensor((self.size, *block.shape), _WORD)
        self._staging = block.new_empty(max(1, _STAGING_BYTES // block.nbytes), *block.shape)
        self._marks: dict[int, Mark] = {}  # the end of each batch that may still be running
        self._launched = self._done = 0
        # Loads the kernels. On the steps' stream, which may still be filling the pool with zeros.
        self._copy([Transfer(RESERVED_BLOCK, 0, to_host) for to_host in (True, False)], kv_pool)

    @contextmanager
    def transferring(self, plan: Plan, kv_pool: Tensor) -> Iterator[None]:
        """Around the launch of a plan's runs, which go first unless they need its own transfers."""
        earlier_plans = self._device.mark() if plan.transfers else None
        needed_now = plan.after_batch > self._launched
        if earlier_plans and needed_now:
            self._launch(plan.transfers, kv_pool, earlier_plans)
        if mark := self._marks.get(plan.after_batch):
            mark.wait()
        yield
        if earlier_plans and not needed_now:
            self._launch(plan.transfers, kv_pool, earlier_plans)

    def batches_done(self) -> int:
        while (mark := self._marks.get(self._done + 1)) and mark.query():
            self._done += 1
            del self._marks[self._done]
        return self._done

    def _launch(self, transfers: list[Transfer], kv_pool: Tensor, after: Mark) -> None:
        with self._device.aside():
            after.wait()
            self._copy(transfers, kv_pool)
            self._launched += 1
            self._marks[self._launched] = self._device.mark()

    def _copy(self, transfers: list[Transfer], kv_pool: Tensor) -> None:
        pool, most = _by_block(kv_pool), len(self._staging)
        for to_host, pairs in _in_stages(transfers):
            slots, blocks = np.array(sorted(pairs)).T
            indices = self._device.tensor(blocks)
            for first in range(0, len(slots), most):
                chosen = indices[first : first + most]
                staged = self._staging[: len(chosen)]
                if to_host:
                    torch.index_select(pool, 0, chosen, out=staged)
                for on_host, on_device in self._stretches(slots[first : first + most].tolist()):
                    target, source = (on_host, on_device) if to_host else (on_device, on_host)
                    target.copy_(source, non_blocking=True)
                if not to_host:
                    pool[chosen] = staged

    def _stretches(self, slots: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Adjacent slots, and their part of the staging buffer."""
        gaps = [at for at in range(1, len(slots)) if slots[at] != slots[at - 1] + 1]
        for start, stop in pairwise([0, *gaps, len(slots)]):
            yield self._slots[slots[start] : slots[stop - 1] + 1], self._staging[start:stop]


def _in_stages(transfers: list[Transfer]) -> Iterator[tuple[bool, set[tuple[int, int]]]]:
    """Sets of (slot, block) that go one way, in any order, to the same effect as the list.

    Restoring into a full pool takes turns at saving a block and filling it. Here all those saves
    come first, so that both ways move in large pieces.
    """
    saves: dict[int, int] = {}  # by target
    loads: dict[int, int] = {}
    loaded_slots: set[int] = set()
    for each in [*transfers, None]:
        if each is None or (each.to_host and (each.block in loads or each.slot in loaded_slots)):
            stages = {True: set(saves.items()), False: {(s, b) for b, s in loads.items()}}
            yield from ((to_host, pairs) for to_host, pairs in stages.items() if pairs)
            saves, loads, loaded_slots = {}, {}, set()
        if each and each.to_host:
            saves[each.slot] = each.block
        elif each:
            loads[each.block] = each.slot
            loaded_slots.add(each.slot)


def _by_block(kv_pool: Tensor) -> Tensor:
    """[blocks, layers, words]"""
    return kv_pool.flatten(2).view(_WORD).transpose(0, 1)
