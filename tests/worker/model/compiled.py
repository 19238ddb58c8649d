"""The decoder with its layers under `torch.compile`, as a baseline for benchmarks."""

import torch

from headrace.worker.model.decoder import Decoder


class OneMixer:
    """Stands in for `Mixers`, whose keys the compiler cannot hash."""

    def __init__(self, mixer):
        self.mixer = mixer

    def __getitem__(self, _):
        return self.mixer


def compiled_decoder(decoder, **options):
    compiled_layer = torch.compile(Decoder.apply_layer, fullgraph=True, **options)

    class Compiled(Decoder):
        def apply_layer(self, layer, *arguments):
            # Given all the weights, it would compile each layer anew.
            bare = Decoder(None, None, self.ops, OneMixer(self.mixers[layer.spec.mixer]))
            compiled_layer(bare, layer, *arguments)

    return Compiled(decoder.spec, decoder.weights, decoder.ops, decoder.mixers)
