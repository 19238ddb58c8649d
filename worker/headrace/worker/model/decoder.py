"""The decoder of every family, written once against the backends' seam."""

from dataclasses import dataclass

from torch import Tensor

from headrace.worker.model.seam import Mixers, Ops
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Layer, Weights


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    weights: Weights
    ops: Ops
    mixers: Mixers

    def embed(self, table: Tensor, places: Tensor, hidden: Tensor) -> None:
        self.ops.embed(self.weights.embedding, self.spec.embedding_scale, table, places, hidden)

    def forward(
        self, hidden: Tensor, places: Tensor, caches: list[Tensor], wanted: Tensor | None = None
    ) -> None:
        """Takes embeddings [tokens, hidden_size] through every layer, in place.

        If only the states at `wanted` will be read, the others stop once their last KV is stored.
        """
        *earlier, (last, last_cache) = zip(self.weights.layers, caches, strict=True)
        for layer, cache in earlier:
            self.apply_layer(layer, hidden, places, cache)
        if wanted is None:
            self.apply_layer(last, hidden, places, last_cache)
        else:
            mixed, states = self._mix(last, hidden, places, last_cache), hidden[wanted]
            self._update(last, mixed[wanted], states)
            hidden[wanted] = states

    def apply_layer(self, layer: Layer, hidden: Tensor, places: Tensor, cache: Tensor) -> None:
        self._update(layer, self._mix(layer, hidden, places, cache), hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.logits(hidden, self.weights.final_norm, self.weights.head)

    def _mix(self, layer: Layer, hidden: Tensor, places: Tensor, cache: Tensor) -> Tensor:
        qkv = self.ops.norm_linear(hidden, layer.mixer.norm, layer.mixer.qkv)
        return self.mixers[layer.spec.mixer].attend(qkv, layer.mixer.qk_norms, places, cache)

    def _update(self, layer: Layer, mixed: Tensor, hidden: Tensor) -> None:
        self.ops.linear_add(mixed, layer.mixer.out, hidden)
        self.ops.mlp_add(hidden, layer.ffn, hidden)
