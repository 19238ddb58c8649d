"""A family whose layers differ in their windows: all but the first have one."""

from dataclasses import replace

from headrace.worker.model.families import qwen2
from tests.checkpoints import tiny_checkpoint


def checkpoint_with_unlike_layers(folder, monkeypatch, window, dtype="float32", **shape):
    def model_spec(fields, real=qwen2.model_spec):
        spec = real(fields | {"use_sliding_window": False, "layer_types": []})
        first, *rest = spec.layers
        windowed = [replace(each, mixer=replace(each.mixer, window=window)) for each in rest]
        return replace(spec, layers=(first, *windowed))

    monkeypatch.setattr(qwen2, "model_spec", model_spec)
    options = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    return tiny_checkpoint(folder, "qwen2", dtype, **options | shape)
