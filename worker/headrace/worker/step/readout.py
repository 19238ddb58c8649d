"""What is read from a prompt's final states: its tokens' logprobs, or its embedding.

Shapes vary, so none of this has a graph.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.wire.plan import Plan, Pooling, Result, Scored
from headrace.worker.step.forward import Forward
from headrace.worker.step.scores import ScoreAsSampled, score_by_softmax

# A whole chunk's logits would take gigabytes.
PROMPT_TOKENS_AT_ONCE = 256


class _Run(NamedTuple):
    row: int
    positions: range  # as far as they are the prompt's
    offset: int  # added to a position, it gives the index of its state


class Readout:
    def __init__(self, forward: Forward, deterministic: bool) -> None:
        self._forward = forward
        self._scores = ScoreAsSampled(forward) if deterministic else score_by_softmax
        self._at_once = min(PROMPT_TOKENS_AT_ONCE, forward.limits.max_model_len)
        self._sums: dict[int, Tensor] = {}  # by row, over the chunks of a prompt so far

    def launch(self, plan: Plan) -> Callable[[Result], None]:
        """Returns a function that completes the plan's result, once the device is done."""
        runs, sampling = [*self._runs(plan)], self._forward.tables.sampling
        scores = self._score([each for each in runs if sampling[each.row].prompt_logprobs])
        vectors = self._pool([each for each in runs if sampling[each.row].pooling])

        def complete(result: Result) -> None:
            result.prompt_logprobs, result.embeddings = scores(), vectors()

        return complete

    def _runs(self, plan: Plan) -> Iterator[_Run]:
        tables, firsts = self._forward.tables, accumulate(plan.counts, initial=0)
        for row, start, count, first in zip(
            plan.rows, plan.starts, plan.counts, firsts, strict=False
        ):
            if row in tables.read_out and start < (length := tables.prompt_lens[row]):
                yield _Run(row, range(start, min(start + count, length)), first - start)

    def _score(self, runs: list[_Run]) -> Callable[[], dict[int, list[Scored]]]:
        """The runs share the head, which takes longer to read than to apply to a few tokens."""
        forward, tables = self._forward, self._forward.tables
        counts: dict[int, int] = {}
        places: list[tuple[int, int, int]] = []
        for row, positions, offset in runs:
            first = max(positions.start + 1, tables.sampling[row].first_scored)
            if scored := range(first, min(positions.stop + 1, tables.prompt_lens[row])):
                counts[row] = len(scored)
                places += ((position - 1 + offset, row, position) for position in scored)
        if not places:
            return dict
        pieces = forward.device.tensor(np.array(places, np.int64)).split(self._at_once)
        table = forward.device.download(torch.cat([*map(self._score_piece, pieces)]))

        def read() -> dict[int, list[Scored]]:
            scores = (Scored(own, int(top_id), top) for own, top_id, top in table.tolist())
            return {row: [*islice(scores, count)] for row, count in counts.items()}

        return read

    def _score_piece(self, places: Tensor) -> Tensor:
        forward, (indices, rows, positions) = self._forward, places.unbind(dim=1)
        logits = forward.decoder.logits(forward.hidden[indices])
        return self._scores(logits, forward.tables.tokens[rows, positions])

    def _pool(self, runs: list[_Run]) -> Callable[[], dict[int, bytes]]:
        forward, tables = self._forward, self._forward.tables
        last_states, means = {}, {}
        for run in runs:
            pooling, length = tables.sampling[run.row].pooling, tables.prompt_lens[run.row]
            is_whole = run.positions.stop == length
            if pooling is not Pooling.LAST_TOKEN:
                self._add(run, length, weighted=pooling is Pooling.WEIGHTED_MEAN)
                if is_whole:
                    means[run.row] = self._sums.pop(run.row)
            elif is_whole:
                last_states[run.row] = forward.hidden[length - 1 + run.offset]
        if not (rows := [*last_states, *means]):
            return dict
        lasts = self._normed(torch.stack([*last_states.values()])).unbind() if last_states else ()
        vectors = forward.device.download(torch.stack([*lasts, *means.values()]))
        return lambda: dict(zip(rows, map(np.ndarray.tobytes, vectors.numpy()), strict=True))

    def _add(self, run: _Run, length: int, weighted: bool) -> None:
        """Such a row takes nothing from the prefix cache, so its first run starts at 0."""
        hidden, (row, positions, offset) = self._forward.hidden, run
        if not positions.start:
            self._sums[row] = hidden.new_zeros(hidden.shape[1], dtype=torch.float32)
        total = length * (length + 1) / 2 if weighted else length
        for start in positions[:: self._at_once]:
            stop = min(start + self._at_once, positions.stop)
            states = self._normed(hidden[start + offset : stop + offset])
            if weighted:
                states *= torch.arange(start + 1, stop + 1, device=states.device)[:, None]
            self._sums[row] += states.sum(dim=0) / total

    def _normed(self, states: Tensor) -> Tensor:
        norm = self._forward.decoder.weights.final_norm
        return F.rms_norm(states.float(), states.shape[1:], norm.weight.float(), norm.eps)
