"""Lists of runs for the recurrent kernels to take.

A list is one array of records. The first holds only the number of those that follow.
"""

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


def chunks_of(runs: Ints, size: int) -> Ints:
    """Each is listed as all that is left of its run."""
    run, index = expand((runs[:, COUNT] + size - 1) // size)
    chunks, before = runs[run], index * size
    chunks[:, FIRST] += before
    chunks[:, COUNT] -= before
    chunks[index > 0, STATE] = CONTINUED
    return chunks
