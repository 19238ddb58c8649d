"""The decoder of every family, written once against the backends' seam."""

from dataclasses import dataclass

from torch import Tensor

from headrace.worker.model.seam import Attention, Ops
from headrace.worker.model.weights import Layer, Weights


@dataclass(frozen=True)
class Decoder:
    weights: Weights
    ops: Ops
    attention: Attention

    def forward(
        self, hidden: Tensor, places: Tensor, kv_pool: Tensor, wanted: Tensor | None = None
    ) -> None:
        """Takes embeddings [tokens, hidden_size] through every layer, in place.

        If only the states at `wanted` will be read, the others stop once their last KV is stored.
        """
        *earlier, (last, last_kv) = zip(self.weights.layers, kv_pool, strict=True)
        for layer, kv in earlier:
            self.apply_layer(layer, hidden, places, kv)
        if wanted is None:
            self.apply_layer(last, hidden, places, last_kv)
        else:
            attended, states = self._attend(last, hidden, places, last_kv), hidden[wanted]
            self._mix(last, attended[wanted], states)
            hidden[wanted] = states

    def apply_layer(self, layer: Layer, hidden: Tensor, places: Tensor, kv: Tensor) -> None:
        self._mix(layer, self._attend(layer, hidden, places, kv), hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.logits(hidden, self.weights.final_norm, self.weights.head)

    def _attend(self, layer: Layer, hidden: Tensor, places: Tensor, kv: Tensor) -> Tensor:
        qkv = self.ops.norm_linear(hidden, layer.attention_norm, layer.qkv)
        return self.attention.attend(qkv, layer.qk_norms, places, kv)

    def _mix(self, layer: Layer, attended: Tensor, hidden: Tensor) -> None:
        self.ops.linear_add(attended, layer.out, hidden)
        self.ops.mlp_add(hidden, layer.mlp_norm, layer.gate_up, layer.down, hidden)
