"""The decoder of every family, written once against the backends' seam."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from headrace.worker.model.seam import Mixers, Ops
from headrace.worker.model.specs import AttentionSpec, ModelSpec
from headrace.worker.model.weights import DeltaNetWeights, Layer, Weights


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    weights: Weights
    ops: Ops
    mixers: Mixers

    def embed(self, table: Tensor, places: Tensor, hidden: Tensor) -> None:
        self.ops.embed(self.weights.embedding, self.spec.embedding_scale, table, places, hidden)

    def forward(
        self,
        hidden: Tensor,
        places_by_layer: list[Tensor],
        caches: list[Tensor],
        wanted: Tensor | None = None,
        taps: Mapping[int, Tensor] | None = None,
    ) -> None:
        """Takes embeddings [tokens, hidden_size] through every layer, in place.

        If only the states at `wanted` will be read, the others stop once their last KV is stored.
        `taps` get a copy of the states after those layers, of which the last cannot be one.
        """
        layers = zip(self.weights.layers, places_by_layer, caches, strict=True)
        *earlier, (last, places, last_cache) = layers
        updates = _zeroed_updates(last, hidden)
        for index, (layer, own, cache) in enumerate(earlier):
            self.apply_layer(layer, hidden, own, cache, updates)
            if taps and index in taps:
                self.ops.tap(hidden, taps[index][: len(hidden)])
        mixed = self.mix(last, hidden, places, last_cache)
        if wanted is None:
            self.update(last, mixed, places, hidden, updates)
        else:
            states = hidden[wanted]
            self.update(last, mixed[wanted], places[wanted], states)
            hidden[wanted] = states

    def apply_layer(
        self,
        layer: Layer,
        hidden: Tensor,
        places: Tensor,
        cache: Tensor,
        updates: list[Tensor] | None = None,
    ) -> None:
        mixed = self.mix(layer, hidden, places, cache)
        self.update(layer, mixed, places, hidden, updates)

    def keep_accepted(self, places: Tensor, caches: list[Tensor], accepted: Tensor) -> None:
        """After a speculative `forward`, takes the states past the tokens that were confirmed."""
        assert self.mixers.recurrence
        for layer, states in zip(self.weights.layers, caches, strict=True):
            if isinstance(layer.mixer, DeltaNetWeights):
                self.mixers.recurrence.keep(layer.mixer.heads, places, states, accepted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.logits(hidden, self.weights.final_norm, self.weights.head)

    def mix(self, layer: Layer, hidden: Tensor, places: Tensor, cache: Tensor) -> Tensor:
        """A layer's first half, up to the mixer's result. It leaves `hidden` as it is."""
        mixer, spec = layer.mixer, layer.spec.mixer
        if isinstance(mixer, DeltaNetWeights):
            assert self.mixers.recurrence
            gates = self.ops.norm_linear(hidden, mixer.norm, mixer.gates) if mixer.gates else None
            qkv = self.ops.norm_linear(hidden, mixer.norm, mixer.qkv)
            return self.mixers.recurrence.mix(qkv, gates, mixer.heads, places, cache)
        assert isinstance(spec, AttentionSpec)
        qkv = self.ops.norm_linear(hidden, mixer.norm, mixer.qkv)
        return self.mixers[spec].attend(qkv, mixer.heads, places, cache)

    def update(
        self,
        layer: Layer,
        mixed: Tensor,
        places: Tensor,
        hidden: Tensor,
        updates: list[Tensor] | None = None,
    ) -> None:
        """A layer's second half, which works on each token alone."""
        updates = updates or _zeroed_updates(layer, hidden)
        ops, post_norms = self.ops, layer.post_norms
        ops.linear_add(mixed, layer.mixer.out, updates[0])
        if post_norms:
            ops.norm_add(updates[:1], post_norms[0], hidden)
        if layer.mlp:
            ops.mlp_add(hidden, layer.mlp, updates[0])
        if layer.experts:
            ops.experts_add(hidden, layer.experts, places, updates[-1])
        if post_norms:
            ops.norm_add(updates, post_norms[1], hidden)


def _zeroed_updates(layer: Layer, hidden: Tensor) -> list[Tensor]:
    """What the layer's results are added to: the residual itself, unless a norm comes between."""
    if not layer.post_norms:
        return [hidden]
    return list(hidden.new_zeros(len(layer.post_norms[1].of_updates) or 1, *hidden.shape))
