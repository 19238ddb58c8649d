"""Changes logits by what a row has already said. The token table is the only state."""

import math

import numpy as np
import torch
from torch import Tensor

from headrace.wire.plan import MAX_DRAFTS, Sampling
from headrace.worker.base.batch import Ints
from headrace.worker.base.draws import NEXT_POSITION, TABLE_ROW
from headrace.worker.model.seam import Device
from headrace.worker.step.tables import Tables

# Keeps the harshest penalty finite, even at the lowest temperature.
_LARGEST = 1e30


class Penalties:
    """What one step's draws ask for. False if that is nothing.

    After drafts, the host's lengths may be too long by MAX_DRAFTS. The device has the true ones.
    """

    def __init__(self, tables: Tables, draws: Ints) -> None:
        self._table = tables.tokens
        self._histories: list[tuple[int, int, int]] = []  # draw, row, prompt length
        self._longest = 0
        self._strengths: list[tuple[float, float, float]] = []
        self._banned: list[tuple[int, int, int]] = []  # draw, token, below which length
        for draw, (row, length) in enumerate(draws[:, [TABLE_ROW, NEXT_POSITION]].tolist()):
            sampling, prompt_len = tables.sampling[row], tables.prompt_lens[row]
            if (strengths := _strengths(sampling)) != (1, 0, 0):
                self._histories.append((draw, row, prompt_len))
                self._longest = max(self._longest, length)
                self._strengths.append(strengths)
            if sampling.min_tokens and length - MAX_DRAFTS < prompt_len + sampling.min_tokens:
                until = prompt_len + sampling.min_tokens
                self._banned += [(draw, token, until) for token in sampling.stop_ids]

    def __bool__(self) -> bool:
        return bool(self._histories or self._banned)

    def apply(self, logits: Tensor, lengths: Tensor, device: Device) -> None:
        """`lengths` has one for each draw."""
        if self._histories:
            self._penalize(logits, lengths, device)
        if self._banned:
            draws, tokens, until = device.tensor(np.array(self._banned)).T
            flat, cells = logits.view(-1), draws * logits.shape[1] + tokens
            flat.scatter_(0, cells, flat[cells].masked_fill(lengths[draws] < until, -math.inf))

    def _penalize(self, logits: Tensor, lengths: Tensor, device: Device) -> None:
        draws, rows, prompt_lens = device.tensor(np.array(self._histories)).T[..., None]
        lengths = lengths[draws]
        strengths = np.array(self._strengths)
        strengths[:, 0] = strengths[:, 0].clip(1 / _LARGEST, _LARGEST)
        repetition, presence, frequency = device.tensor(strengths.astype(np.float32)).T[..., None]
        positions = torch.arange(self._longest, device=logits.device)
        # Short rows repeat their last token. Writing a logit twice writes the same value.
        cells = draws * logits.shape[1] + self._table[rows, positions.minimum(lengths - 1)]
        generated = ((positions >= prompt_lens) & (positions < lengths)).float()
        flat = logits.view(-1)
        counts = torch.zeros_like(flat).scatter_add_(0, cells.view(-1), generated.view(-1))[cells]
        seen = flat[cells]
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        seen = seen - frequency * counts - presence * (counts > 0)
        flat.scatter_(0, cells.view(-1), seen.clamp(-_LARGEST, _LARGEST).view(-1))


def _strengths(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
