"""What a step's kernels read, at the fixed addresses that graphs need."""

import numpy as np
import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.batch import PLACE_FIELDS, Batch, Ints, Limits
from headrace.worker.base.device import Device
from headrace.worker.base.draws import DRAW_FIELDS


class Inputs:
    """Each cache's places follow the last one's, so a graph's addresses follow from its tokens."""

    def __init__(self, device: Device, limits: Limits, caches: int) -> None:
        self._device, self._caches = device, caches
        self._draw_words = limits.max_running * DRAW_FIELDS
        words = self._draw_words + caches * _pitch(limits.max_batch_tokens)
        self._words = torch.zeros(words, dtype=torch.int32, device=device.torch)
        self.draws = self._words[: self._draw_words].view(-1, DRAW_FIELDS)

    def places(self, tokens: int) -> Tensor:
        """[caches, tokens, PLACE_FIELDS], if batches of so many tokens were staged."""
        shape, strides = (self._caches, tokens, PLACE_FIELDS), (_pitch(tokens), PLACE_FIELDS, 1)
        return self._words.as_strided(shape, strides, self._draw_words)

    def stage(self, draws: Ints, batches: list[Batch]) -> None:
        """Uploads the draws and all places with one copy."""
        at, pitch = self._draw_words, _pitch(batches[0].tokens) if batches else 0
        words = np.zeros(at + len(batches) * pitch, np.int32)
        words[: draws.size] = draws.ravel()
        for batch in batches:
            words[at : at + batch.places.size] = batch.places.ravel()
            at += pitch
        self._device.upload(self._words, words)


def _pitch(tokens: int) -> int:
    """A multiple of 16 bytes, since Triton compiles a kernel again for another alignment."""
    return ceil_div(tokens, 4) * 4 * PLACE_FIELDS
