"""What MTP and DFlash heads share: their place in the steps, and how their drafts are drawn.

A head reads the model's states, which last for one step. So it follows every step, and writes its
KV for all of that step's tokens, into further layers of the same blocks. It drafts at the places
of the step that will verify the drafts, and with that step's draws: so with the same noise.
"""

from torch import Tensor
from torch.nn import functional as F

from headrace.wire.plan import Plan
from headrace.worker.base.draws import FILTERS, PENALTIES
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.draft_heads import DraftHeadSpec, DraftHeadWeights
from headrace.worker.model.weights import Norm
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.vocabulary import Vocabulary
from headrace.worker.step.forward import Forward


class DraftHead(Drafter):
    uses_places = True

    def __init__(self, forward: Forward, decoder: Decoder) -> None:
        spec, weights = decoder.spec, decoder.weights
        assert isinstance(spec, DraftHeadSpec) and isinstance(weights, DraftHeadWeights)
        self.decoder, self.spec, self.weights, self._forward = decoder, spec, weights, forward
        self.taps: dict[int, Tensor] = {}
        self._vocabulary = Vocabulary(spec, weights, forward.tables)
        self._drawn = forward.tables.tokens.new_zeros(forward.limits.max_running)
        self.pass_layers = len(spec.layers)
        block_bytes = sum(pool[0].nbytes for pool in forward.pools.by_head_layer)
        self.key_bytes = block_bytes / forward.limits.block_size
        of_layers = weights.step_bytes() - weights.head.weight.nbytes
        self.pass_bytes = of_layers + weights.fc.nbytes + self._vocabulary.least_bytes

    def follow(self, tokens: int) -> None:
        raise NotImplementedError

    def on_places(self, plan: Plan, rows: int, width: int) -> None:
        forward = self._forward
        self._prepare()
        extras = bool(forward.tables.extras(plan.rows) & (FILTERS | PENALTIES))
        forward.graphs.run(self._draft, rows, width, extras, self._vocabulary.choose(plan))

    def capture_on_places(self, rows: int, width: int) -> None:
        self._prepare()
        for extras in (True, False):
            for narrow in self._vocabulary.choices:
                self._forward.graphs.capture(self._draft, rows, width, extras, narrow)

    def _prepare(self) -> None:
        """Plans any attention that the model has not."""

    def _draft(self, rows: int, width: int, extras: bool, narrow: bool) -> None:
        raise NotImplementedError

    def _places(self, tokens: int) -> list[Tensor]:
        """For each of the head's layers."""
        places = self._forward.inputs.places(tokens)
        return [places[cache] for cache in self._forward.pools.cache_of_head_layer]

    def _draw(self, states: Tensor, draws: Tensor, extras: bool, narrow: bool) -> None:
        """Into the token table. Both tensors are contiguous."""
        ops, tables = self.decoder.ops, self._forward.tables
        logits = self._vocabulary.logits(ops, states, narrow)
        if extras:
            ops.penalize(logits, draws, tables.settings, tables.tokens)
        ops.draw(logits, draws, extras, tables.tokens, self._drawn[: len(draws)])


def normed(states: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], norm.weight, norm.eps)
