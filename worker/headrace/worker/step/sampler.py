"""From a forward pass's states to tokens. The head and all that follows it are one graph."""

import math
from collections.abc import Callable, Sequence

import torch

from headrace.wire.plan import Logprobs, Plan, Result
from headrace.worker.base.draws import ALL_EXTRAS, FILTERS, INDEX, LOGPROBS, MASKS, PENALTIES
from headrace.worker.step.forward import Forward
from headrace.worker.step.graphs import round_up
from headrace.worker.step.masks import Drafts, Masks


class Sampler:
    def __init__(self, forward: Forward, max_logprobs: int) -> None:
        self._forward = forward
        self.drawn = forward.tables.tokens.new_zeros(rows := forward.limits.max_running)
        self._reports = self.drawn.new_zeros((rows, 1 + max_logprobs, 2), dtype=torch.float32)
        spec = forward.decoder.spec  # of one rank, but each rank gathers all logits
        self.masks = Masks(forward.device, rows, spec.vocab_size * spec.ranks)

    def sample(
        self, rows: list[int], width: int = 1, drafts: Drafts | None = None
    ) -> Callable[[], Result]:
        """Makes the staged draws, `width` for each row. Read them once the device is done."""
        forward, count = self._forward, len(rows) * width
        extras, padded_to = forward.tables.extras(rows), round_up(count, forward.graphs.row_sizes)
        failures = self.masks.stage(rows, padded_to, drafts) if extras & MASKS else None
        if rows:
            with forward.device.span("sample"):
                forward.graphs.run(self.launch, padded_to, extras)
        drawn = forward.device.download(self.drawn[:count])

        def tokens() -> list[int]:
            tokens = drawn.tolist()
            # The device knows only that it found no token.
            for draw, failure in failures().items() if failures else ():
                tokens[draw] = failure.value
            return tokens

        if not extras & LOGPROBS:
            return lambda: Result(tokens(), [1] * count)
        reports = forward.device.download(self._reports[:count])
        asked = [forward.tables.sampling[row].logprobs for row in rows for _ in range(width)]

        def read() -> Result:
            values, ids = reports[:, :, 0].tolist(), reports[:, :, 1].int().tolist()
            logprobs = {
                draw: Logprobs(values[draw][0], ids[draw][1 : 1 + top], values[draw][1 : 1 + top])
                for draw, top in enumerate(asked)
                if top is not None
            }
            for each in logprobs.values():
                while each.top_values and each.top_values[-1] == -math.inf:  # it was filtered out
                    del each.top_ids[-1], each.top_values[-1]
            return Result(tokens(), [1] * count, logprobs)

        return read

    def launch(self, count: int, extras: int) -> None:
        forward, drawn = self._forward, self.drawn[:count]
        ops, tables, draws = forward.decoder.ops, forward.tables, forward.inputs.draws[:count]
        scores = logits = forward.decoder.logits(forward.hidden[draws[:, INDEX]])
        if extras & LOGPROBS and extras & (MASKS | PENALTIES):
            scores = logits.clone()  # logprobs are the model's own, unless they are processed
        if extras & MASKS:
            ops.mask(scores, self.masks.bits, self.masks.of_draw[:count])
        if extras & PENALTIES:
            ops.penalize(scores, draws, tables.settings, tables.tokens)
        cutoffs = ops.draw(scores, draws, bool(extras & FILTERS), tables.tokens, drawn)
        if extras & LOGPROBS:
            ops.logprobs(logits, draws, tables.settings, drawn, self._reports, scores, cutoffs)

    def capture(self, count: int, mixes: Sequence[int] = ALL_EXTRAS) -> None:
        forward = self._forward
        forward.inputs.stage(forward.tables.draws(Plan(), count), [])
        for extras in reversed(mixes):
            forward.graphs.capture(self.launch, count, extras)
