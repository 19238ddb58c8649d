"""What MTP and DFlash heads share: their place in the steps, and how their drafts are drawn.

A head reads the model's states, which last for one step. So it follows every step, and makes KV of
all that step's tokens, in further layers of the same blocks; that may wait in a backlog. It drafts
at the places of the step that will verify the drafts, and with that step's draws: so with the same
noise.
"""

from torch import Tensor

from headrace.wire.plan import Plan
from headrace.worker.base.batch import Kind
from headrace.worker.base.draws import FILTERS, PENALTIES
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.draft_heads import DraftHeadSpec, DraftHeadWeights
from headrace.worker.model.specs import AttentionSpec
from headrace.worker.model.weights import AttentionWeights, Layer, Linear, Norm
from headrace.worker.speculation.backlog import Backlog
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.vocabulary import Vocabulary
from headrace.worker.step.forward import Forward


class DraftHead(Drafter):
    uses_places = True

    def __init__(self, forward: Forward, decoder: Decoder, states: Tensor) -> None:
        """Each of the model's steps leaves what the head reads in `states`."""
        spec, weights = decoder.spec, decoder.weights
        assert isinstance(spec, DraftHeadSpec) and isinstance(weights, DraftHeadWeights)
        self.decoder, self.spec, self.weights, self._forward = decoder, spec, weights, forward
        self.taps: dict[int, Tensor] = {}
        self._states, self._backlog = states, Backlog(forward, states, self._store)
        self._vocabulary = Vocabulary(spec, weights, forward.tables)
        self._drawn = forward.tables.tokens.new_zeros(forward.limits.max_running)
        self.pass_layers = len(spec.layers)
        block_bytes = sum(pool[0].nbytes for pool in forward.pools.by_head_layer)
        self.key_bytes = block_bytes / forward.limits.block_size
        of_layers = weights.step_bytes() - weights.head.weight.nbytes
        self.pass_bytes = of_layers + weights.fc.nbytes + self._vocabulary.whole_bytes
        of_kv = sum(_without_queries(layer)[0].weight.nbytes for layer in weights.layers)
        self.upkeep_bytes = weights.fc.nbytes + of_kv

    def before_plan(self, plan: Plan) -> None:
        if not self._backlog.can_outlast(plan):
            self._backlog.flush()

    def before_step(self, plan: Plan) -> bool:
        if plan.slacks:
            self._backlog.flush()
        return True

    def follow(self, plan: Plan) -> None:
        if self._backlog.takes(plan):
            self._backlog.add(plan)
        else:
            self._forward.graphs.run(self._store_step, self._forward.staged[0].tokens)

    def capture_all(self) -> None:
        graphs = self._forward.graphs
        for tokens in sorted({*graphs.prefill_sizes, *graphs.row_sizes}, reverse=True):
            kind = Kind.DECODE if tokens in graphs.row_sizes else Kind.PREFILL
            self._forward.stage_padding(kind, tokens)
            graphs.capture(self._store_step, tokens)
        self._backlog.capture_all()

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

    def _store_step(self, tokens: int) -> None:
        self._store(self._states[:tokens], self._forward.inputs.places(tokens))

    def _store(self, states: Tensor, places: Tensor) -> None:
        """Makes the head's KV. `places` is [caches, tokens, PLACE_FIELDS]."""
        raise NotImplementedError

    def _project(self, states: Tensor) -> Tensor:
        """By the head's first matrix.

        Outside the graphs it has the form of an addition, as the model's own products in cuBLAS do.
        It then finds most of its kernels loaded (see backends/cuda/cublas.py).
        """
        fc = self.weights.fc
        if len(states) <= max(self._forward.graphs.prefill_sizes, default=0):
            return states @ fc.T
        return states.new_zeros(len(states), len(fc)).addmm_(states, fc.T)

    def _store_layers(self, x: Tensor, norm: Norm, places: Tensor) -> None:
        """Every layer's keys and values, of the same input."""
        ops, pools = self.decoder.ops, self._forward.pools
        layers = self.weights.layers, pools.cache_of_head_layer, pools.by_head_layer
        for layer, own, pool in zip(*layers, strict=True):
            mixer, spec = layer.mixer, layer.spec.mixer
            assert isinstance(mixer, AttentionWeights) and isinstance(spec, AttentionSpec)
            linear, columns = _without_queries(layer)
            keys_values = ops.norm_linear(x, norm, linear)[:, columns]
            self.decoder.mixers[spec].store(keys_values, mixer.heads, places[own], pool)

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


def _without_queries(layer: Layer) -> tuple[Linear, slice]:
    """The product for its keys and values, and their columns. A packed matrix stays whole."""
    qkv, spec = layer.mixer.qkv, layer.spec.mixer
    assert isinstance(spec, AttentionSpec)
    kv = slice(spec.heads * spec.head_dim, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    if not isinstance(qkv.weight, Tensor):
        return qkv, kv
    return Linear(qkv.weight[kv], None if qkv.bias is None else qkv.bias[kv]), slice(None)
