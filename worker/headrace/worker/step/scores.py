"""Two ways from logits [tokens, vocabulary] and each token's id to its score.

Both return [tokens, 3]: the token's logprob, the likeliest token, and that one's logprob.
"""

import numpy as np
import torch
from torch import Tensor

from headrace.wire.plan import Sampling
from headrace.worker.base import draws as fields
from headrace.worker.step.forward import Forward


def score_by_softmax(logits: Tensor, ids: Tensor) -> Tensor:
    logprobs = logits.log_softmax(dim=1)
    own = logprobs.gather(1, ids.long()[:, None])[:, 0]
    top, top_ids = logprobs.max(dim=1)
    return torch.stack([own, top_ids.float(), top], dim=1)


class ScoreAsSampled:
    """By the sampler's own kernel, so that a token gets the very logprob that it was drawn with."""

    def __init__(self, forward: Forward) -> None:
        self._ops = forward.decoder.ops
        self._settings = torch.zeros_like(forward.tables.settings[:1])
        settings = np.frombuffer(fields.row_settings(Sampling(logprobs=1), 0), np.int32)
        forward.device.upload(self._settings[0], settings)

    def __call__(self, logits: Tensor, ids: Tensor) -> Tensor:
        draws = ids.new_zeros(len(ids), fields.DRAW_FIELDS)  # all of the one row of settings
        reports = logits.new_empty(len(ids), 2, 2)
        self._ops.logprobs(logits, draws, self._settings, ids, reports)
        return torch.stack([reports[:, 0, 0], reports[:, 1, 1], reports[:, 1, 0]], dim=1)
