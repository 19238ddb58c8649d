"""What a step's kernels read, at the fixed addresses that graphs need."""

import numpy as np
import torch

from headrace.worker.base.batch import PLACE_FIELDS, Ints, Limits
from headrace.worker.base.device import Device
from headrace.worker.base.draws import DRAW_FIELDS


class Inputs:
    def __init__(self, device: Device, limits: Limits) -> None:
        self._device = device
        self._draw_words = limits.max_running * DRAW_FIELDS
        words = self._draw_words + limits.max_batch_tokens * PLACE_FIELDS
        self._words = torch.zeros(words, dtype=torch.int32, device=device.torch)
        self.draws = self._words[: self._draw_words].view(-1, DRAW_FIELDS)
        self.places = self._words[self._draw_words :].view(-1, PLACE_FIELDS)

    def stage(self, draws: Ints, places: Ints) -> None:
        """Uploads both with one copy."""
        words = np.zeros(self._draw_words + places.size, np.int32)
        words[: draws.size] = draws.ravel()
        words[self._draw_words :] = places.ravel()
        self._device.upload(self._words, words)
