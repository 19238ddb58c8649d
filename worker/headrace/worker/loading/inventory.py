"""Which tensors a model needs. An update is judged by that before anything is overwritten."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from headrace.wire.errors import StartupError
from headrace.worker.loading.checkpoint import FLOATS, Checkpoint
from headrace.worker.loading.sharding import Part, layer_parts, names_of
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import DeltaNetSpec, ModelSpec, Names, Product
from headrace.worker.model.weights import Layer, Weights

_UNNEEDED = (
    *(".inv_freq", ".weight_shape"),  # they follow from the config
    ".weight_zero_point",  # of FP8, where it is 0
    # For rounding activations, which are kept in 16 bits or scaled as they come, and FP8 KV.
    *(".input_scale", ".input_zero_point", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


class Needed(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole, whatever a rank takes
    formats: Collection[str] = FLOATS


def is_optional(name: str, names: Names) -> bool:
    return name.endswith(_UNNEEDED) or name.startswith(names.skipped)


def is_in_decoder(name: str, names: Names) -> bool:
    modules = names.embedding, names.layers, names.final_norm, names.head
    return name.startswith(tuple(f"{each}." for each in modules))


def stored_tables(spec: ModelSpec, names: Names, checkpoint: Checkpoint) -> list[str]:
    """The embedding's module, and the head's. If they are tied, either may be left out."""
    tables = [names.embedding, names.head]
    if not spec.tied_head:
        return tables
    return [each for each in tables if f"{each}.weight" in checkpoint] or tables[:1]


class Inventory:
    """Of a model, or of its MTP head. Checks read no values."""

    def __init__(self, weights: Weights, spec: ModelSpec, loaded_from: Checkpoint | None) -> None:
        """Each quantizer has its own tensors, so there an update must have just those loaded."""
        self._weights, self._stored = weights, None
        if spec.stored and loaded_from:
            names = names_of(spec, loaded_from.modules)
            prefix = f"{spec.root if isinstance(spec, DraftHeadSpec) else names.layers}."
            kinds = {name: loaded_from.stored_as(name) for name in loaded_from}
            self._stored = [
                Needed(name, loaded_from.shape(name), FLOATS if kind in FLOATS else [kind])
                for name, kind in kinds.items()
                if name.startswith(prefix) and not is_optional(name, names)
            ]

    def check(self, checkpoint: Checkpoint, spec: ModelSpec) -> list[str]:
        """Returns the tensors that lie outside the decoder, and that no family skips."""
        if spec.stored and not self._stored:
            raise StartupError("a quantized checkpoint with --random-weights takes no update")
        names = names_of(spec, checkpoint.modules)
        needed = self._needed(checkpoint, spec, names)
        known = {each.name for each in needed}
        others = sorted(n for n in checkpoint if not (n in known or is_optional(n, names)))
        if isinstance(spec, DraftHeadSpec):
            others = [name for name in others if name.startswith(f"{spec.root}.")]
        if missing := [each.name for each in needed if each.name not in checkpoint]:
            more = f", and lacks {count} more" if (count := len(set(missing)) - 1) else ""
            instead = f"; it has unknown ones, such as {others[0]!r:.200}" if others else ""
            raise StartupError(f"{checkpoint.folder} has no tensor {missing[0]}{more}{instead}")
        for each in needed:
            checkpoint.check(*each)
        refuse_any(checkpoint, [name for name in others if is_in_decoder(name, names)])
        return others

    def _needed(self, checkpoint: Checkpoint, spec: ModelSpec, names: Names) -> list[Needed]:
        size, norms = spec.hidden_size, [names.final_norm]
        if isinstance(spec, DraftHeadSpec):
            if self._stored:
                return self._stored
            norms += [f"{spec.root}.{each}" for each in spec.fc_norms]
            needed = [Needed(f"{spec.root}.fc.weight", (size, spec.fc_states * size))]
        else:
            tables = stored_tables(spec, names, checkpoint)
            needed = [
                Needed(f"{each}.weight", (spec.vocab_size * spec.ranks, size)) for each in tables
            ]
        needed += [Needed(checkpoint.name(each), (size,)) for each in norms]
        needed += self._stored or _Dense(checkpoint, spec, names).of_layers(self._weights.layers)
        return needed


def refuse_any(checkpoint: Checkpoint, strangers: list[str]) -> None:
    if strangers:
        raise StartupError(f"{checkpoint.folder}: {strangers[0]!r:.200} has no place in this model")


class _Dense(NamedTuple):
    """What the Filler reads of an unquantized checkpoint, on any rank."""

    checkpoint: Checkpoint
    spec: ModelSpec
    names: Names

    def of_layers(self, layers: list[Layer]) -> Iterator[Needed]:
        parts = layer_parts(self.spec, self.names)
        for index, layer in enumerate(layers):
            for product in self.spec.products(layer.spec):
                for part in parts[index][product.name]:
                    yield from self._of_part(layer, product, part)
            yield from self._beside_products(index, layer)

    def _of_part(self, layer: Layer, product: Product, part: Part) -> Iterator[Needed]:
        is_transposed = product.experts and self.names.transposed_experts
        shapes: dict[str, tuple[int, ...]] = {"weight": part.shape[:: -1 if is_transposed else 1]}
        shapes |= {"bias": part.shape[:1]} if product.bias else {}
        for kind, shape in shapes.items():
            if not (product.experts and layer.experts):
                yield Needed(f"{part.module}.{kind}", shape)
            elif "{}" in part.module:
                modules = map(part.module.format, range(layer.experts.spec.count))
                yield from (Needed(self.checkpoint.name(each, kind), shape) for each in modules)
            else:
                name = self.checkpoint.name(part.module, kind)
                yield Needed(name, (layer.experts.spec.count, *shape))

    def _beside_products(self, index: int, layer: Layer) -> Iterator[Needed]:
        names, mixer, ranks = self.names.within(layer.spec), layer.spec.mixer, self.spec.ranks
        shapes = {ours: tuple(norm.weight.shape) for ours, norm in layer.norms.items()}
        if isinstance(mixer, DeltaNetSpec):
            shapes["conv"] = mixer.channels * ranks, 1, mixer.conv_width
            shapes["log_rates"] = shapes["step_bias"] = (mixer.value_heads * ranks,)
        for ours, shape in shapes.items():
            yield Needed(self.checkpoint.name(names.modules(index, ours)[0]), shape)
        for ours, vector in layer.vectors.items():
            size = len(vector) * (ranks if ours == "sinks" else 1)
            yield Needed(names.modules(index, ours)[0], (size,))
