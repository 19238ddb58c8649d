from collections import Counter
from dataclasses import replace
from statistics import mean

import pytest
import torch

from headrace.worker.backends.plain import ops
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.base.packed import MXFP4, Packing, Quantized
from headrace.worker.loading import random_weights as loading
from headrace.worker.loading.config import read_spec
from tests.bench.shapes import shape_folder
from tests.checkpoints import tiny_checkpoint
from tests.worker.engine import Engine, random_prompts


@pytest.fixture
def folder(tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    tiny_checkpoint(tmp_path, "qwen3", attention_bias=True, **shape)
    (tmp_path / "model.safetensors").unlink()
    return tmp_path


def test_a_config_alone_is_served_with_the_same_varied_answers_each_time(folder):
    first, second = (
        Engine(folder, random_weights=True, keep_logits=True).generate(
            random_prompts([9] * 4, 320), 4
        )
        for _ in range(2)
    )
    assert all(logits.isfinite().all() for answer in first for logits in answer.logits)
    assert [each.tokens for each in first] == [each.tokens for each in second]
    assert len({tuple(each.tokens) for each in first}) == 4


NARROW = {"hidden_size": 256, "intermediate_size": 32, "vocab_size": 1024, "head_dim": 32}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 32}
NARROW |= {"num_experts": 32, "global_head_dim": 64}
SMALL = {"max_model_len": 512, "max_running": 1, "random_weights": True}


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b"])
def test_tokens_spread_over_the_experts_in_every_layer_of_a_deep_model(
    shape, tmp_path, monkeypatch
):
    engine, loads = Engine(shape_folder(tmp_path, shape, **NARROW), **SMALL), Counter()

    def counting(x, experts, route=ops.route):
        chosen, weights = route(x, experts)
        for expert in chosen.flatten().tolist():
            loads[id(experts), expert] += 1
        return chosen, weights

    monkeypatch.setattr(ops, "route", counting)
    (answer,) = engine.generate(random_prompts([384], 1024), 3)
    # The last layer's experts see only the tokens whose logits are wanted.
    for layer in engine.runner.forward.decoder.weights.layers[:-1]:
        counts = [loads[id(layer.experts), expert] for expert in range(32)]
        assert 0.25 < min(counts) / mean(counts) < max(counts) / mean(counts) < 2.5
    assert answer.tokens[0] != answer.tokens[1] != answer.tokens[2]  # also with a tied head


@pytest.mark.parametrize("packing", [MXFP4, Packing(8, 128, floating=True), Packing(8)], ids=str)
def test_packed_experts_are_filled_whole_a_piece_at_a_time(packing, tmp_path, monkeypatch):
    spec = read_spec(shape_folder(tmp_path, "gpt-oss-20b", layers=1, **NARROW))
    monkeypatch.setattr(CpuDevice, "keeps_packed", True)
    monkeypatch.setattr(loading, "_PIECE_ELEMENTS", 300 * 256)
    pieces, pack = [], Quantized.packed
    monkeypatch.setattr(Quantized, "packed", lambda self: pieces.append(self) or pack(self))
    weights = loading.random_weights(replace(spec, packing=packing), CpuDevice(), torch.float32)
    assert max(each.codes.numel() for each in pieces) <= 300 * 256
    matrix = weights.layers[0].experts.gate_up.weight
    own = pieces[-11:-4]  # its 2,048 rows, before the 8,192 short ones of `down`
    assert matrix.codes.equal(torch.cat([pack(each).codes for each in own]))
    assert matrix.scales.equal(torch.cat([pack(each).scales for each in own], dim=1))
    deviation, middle = torch.std_mean(torch.cat([each.dense() for each in own]) * 256**0.5)
    assert abs(middle) < 0.01 and 0.9 < deviation < 1.2
