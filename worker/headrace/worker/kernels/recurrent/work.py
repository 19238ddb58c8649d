"""Lists of runs for the recurrent kernels to take.

A list is one array of records. The first holds only the number of those that follow.
"""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from headrace.worker.base.batch import POSITION, SLOT, Batch, Ints, expand, offsets
from headrace.worker.base.device import Device

RUN_FIELDS = 4
# The index of the run's first token, its tokens, its state's slot, and its first position.
FIRST, COUNT, STATE, START = range(RUN_FIELDS)
CONTINUED = -1  # in place of the slot, in a chunk that is not its run's first


class RunList:
    def __init__(self, device: Device, most: int) -> None:
        self._device = device
        words = (1 + most) * RUN_FIELDS
        self.records: Tensor = torch.zeros(words, dtype=torch.int32, device=device.torch)

    def upload(self, runs: Ints) -> None:
        header = np.full(RUN_FIELDS, len(runs), np.int32)
        self._device.upload(self.records, np.concatenate([header, runs.ravel()]))


def runs_of(batch: Batch) -> Ints:
    """One for each row, with its drafts. Padding starts anew, whatever its slot holds."""
    borders = offsets(batch.counts)[:: batch.width]
    runs = np.empty((len(borders) - 1, RUN_FIELDS), np.int32)
    runs[:, FIRST], runs[:, COUNT] = borders[:-1], borders[1:] - borders[:-1]
    places = batch.places[borders[:-1]]
    runs[:, STATE], runs[:, START] = places[:, SLOT], places[:, POSITION] * (places[:, SLOT] > 0)
    return runs


def legs_of(runs: Ints, snapshots: tuple[tuple[int, int], ...]) -> tuple[Ints, Ints]:
    """The runs, cut at their snapshots, and the index of each run's first leg.

    A leg's slot is the one that gets the state at its end.
    """
    legs: list[tuple[int, ...]] = []
    firsts, ahead = [], deque(snapshots)
    for first, count, slot, start in runs.tolist():
        firsts.append(len(legs))
        end, shift = first + count, start - first
        while ahead and ahead[0][0] < end:
            cut, target = ahead.popleft()
            legs.append((first, cut - first, target, first + shift))
            first = cut
        legs.append((first, end - first, slot, first + shift))
    return np.array(legs, np.int32).reshape(-1, RUN_FIELDS), np.array(firsts, np.int32)


def flushes_of(runs: Ints, snapshots: tuple[tuple[int, int], ...]) -> Ints:
    """Runs of no tokens, which leave no log in the slots of these runs and their snapshots."""
    flushes = np.zeros((len(runs) + len(snapshots), RUN_FIELDS), np.int32)
    flushes[:, STATE] = [*runs[:, STATE], *(slot for _, slot in snapshots)]
    flushes[: len(runs), START] = runs[:, START]
    return flushes


def chunks_of(legs: Ints, size: int) -> tuple[Ints, Ints]:
    """Each is listed as all that is left of its leg. Also the index of each leg's first."""
    counts = (legs[:, COUNT] + size - 1) // size
    leg, index = expand(counts)
    chunks, before = legs[leg], index * size
    chunks[:, FIRST] += before
    chunks[:, COUNT] -= before
    chunks[:, STATE] = CONTINUED
    return chunks, offsets(counts)[:-1]
