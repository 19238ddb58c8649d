"""Rounding on load, and `headrace quantize`."""

import json
import os
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from headrace.cli import main
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.base.packed import Packing, round_to_nearest
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.tools.quantize.awq import rescale
from headrace.worker.tools.quantize.calibration import Calibration
from headrace.worker.tools.quantize.export import Export
from tests import packers
from tests.checkpoints import edit_tensors, tiny_checkpoint
from tests.e2e.serving import Served
from tests.worker.engine import Engine, random_prompts, relative_error

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "head_dim": 32,
    "max_position_embeddings": 64,
}
QUICK = ["--calibration-tokens", "512", "--device", "cpu"]


def with_outliers(folder, family, **overrides):
    """A few inputs of each matrix are far larger than the rest, as in trained models."""
    tiny_checkpoint(folder, family, **SHAPE | {"initializer_range": 0.03} | overrides)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("layernorm.weight", "v_proj.bias", "up_proj.bias")):
            tensor[::32] *= 12
    edit_tensors(folder, **tensors)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_outliers(tmp_path_factory.mktemp("source"), "qwen2")


def logits(engine):
    answers = engine.generate(random_prompts([30] * 16, 320, seed=5), 1)
    return torch.stack([answer.logits[0] for answer in answers])


def error_of(folder, source):
    return relative_error(*(logits(Engine(each, keep_logits=True)) for each in (folder, source)))


@pytest.mark.parametrize("packing", [Packing(8), Packing(4, 32), Packing(2, 64)], ids=str)
def test_no_weight_moves_by_more_than_half_a_step(packing):
    torch.manual_seed(0)
    weight = torch.randn(5, 128)
    weight[1], weight[2], weight[3] = weight[1].abs(), -weight[2].abs(), 0
    rounded = round_to_nearest(weight, packing)
    steps = rounded.scales.repeat_interleave(packing.group or 128, dim=1)
    assert ((rounded.dense() - weight).abs() <= steps / 2).all()
    assert rounded.zeros.min() == 1


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_on_load_each_row_is_rounded_to_8_bits(source, name):
    exact, rounded = (
        Engine(source, quantization=each).runner.forward.decoder.weights.layers[1].mixer.qkv.weight
        for each in (None, name)
    )
    largest = exact.abs().amax(dim=1, keepdim=True)
    # Half a step: of 255 over the range, or of 4 significant bits.
    allowed = largest / 250 if name == "int8" else exact.abs() / 16 + largest * 2**-18
    assert ((rounded - exact).abs() <= allowed).all()
    assert all(len(row.unique()) < len(row) for row in rounded)


def test_rescaling_alone_leaves_the_model_as_it_was(tmp_path):
    source = with_outliers(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    engine, config = Engine(source, keep_logits=True), read_spec(source)
    before, weights = logits(engine), engine.runner.forward.decoder.weights
    calibration = Calibration(config, replace(weights, layers=[*weights.layers]), CpuDevice(), 64)
    passages = torch.tensor(random_prompts([64] * 4, 320))
    for index, (layer, inputs) in enumerate(calibration.observe(passages)):
        scales = rescale(layer, inputs, Packing(3, 64))
        assert all(each.std() > 0 for each in scales.values())
        weights.layers[index] = layer
    engine.forget()
    assert relative_error(logits(engine), before) < 1e-5


@pytest.mark.parametrize(
    ("family", "bits", "overrides"),
    [
        ("qwen2", 4, {}),
        ("qwen3", 3, {"tie_word_embeddings": True}),
        ("phi3", 2, {}),
        ("llama", 4, {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_awq_beats_plain_rounding(tmp_path, family, bits, overrides):
    source, errors = with_outliers(tmp_path / "source", family, **overrides), {}
    for method in ("awq", "round"):
        flags = ["--bits", str(bits), "--method", method, *QUICK]
        assert main(["quantize", str(source), str(tmp_path / method), *flags]) == 0
        errors[method] = error_of(tmp_path / method, source)
    assert errors["awq"] < 0.7 * errors["round"]


@pytest.mark.parametrize("bits", [4, 3, 2])
def test_autogptq_reads_what_was_written_as_we_do(source, tmp_path, bits):
    assert main(["quantize", str(source), str(tmp_path), "--bits", str(bits), *QUICK]) == 0
    # As version 1 writes it. Every later release must read this.
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": bits,
        "group_size": 64,
        "desc_act": False,
        "sym": False,
        "meta": {"headrace_format": 1, "headrace_method": "awq"},
    }
    tensors = load_file(tmp_path / "model-00001-of-00003.safetensors")
    theirs = packers.gptq_linear(bits, 64, inputs=192, outputs=128).float()
    theirs.load_state_dict(
        {kind: tensors[f"model.layers.0.mlp.down_proj.{kind}"] for kind in theirs.state_dict()}
    )
    ours = load_weights(Checkpoint(tmp_path), read_spec(tmp_path), CpuDevice(), torch.float32)
    assert torch.equal(theirs(torch.eye(192)).T, ours.layers[0].mlp.down.weight)


@pytest.mark.slow
def test_calibrated_on_a_file_and_served(source, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("The wheel turns, and the mill grinds. " * 20)
    out = tmp_path / "new" / "model"
    assert main(["quantize", str(source), str(out), "--calibration", str(text), *QUICK]) == 0
    assert "2/2" in capsys.readouterr().err
    with Served(out, kv_cache_dtype="fp8") as server:
        assert main(["perplexity", str(text), "--target", server.target]) == 0
    assert "weights int4-g64, KV float8_e4m3fn" in capsys.readouterr().out
    assert main(["quantize", str(out), str(tmp_path / "again")]) == 1
    assert "already int4-g64" in capsys.readouterr().err


def test_an_empty_folder_is_filled_not_replaced(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["quantize", str(source), ".", "--method", "round"]) == 0
    assert "config.json" in os.listdir()
    assert not list(tmp_path.glob(".*"))


def disk_full(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("mishap", [disk_full, signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_cut_short_leaves_nothing(source, tmp_path, monkeypatch, mishap):
    finish = mishap if callable(mishap) else lambda *_: os.kill(os.getpid(), mishap)
    monkeypatch.setattr(Export, "finish", finish)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    try:
        status = main(["quantize", str(source), str(tmp_path / "out"), "--method", "round"])
    except SystemExit as exit:
        status = exit.code
    assert status == (1 if callable(mishap) else 128 + mishap)
    assert not list(tmp_path.iterdir())


def test_mistakes_are_refused_before_any_work(source, tmp_path, capsys):
    def refusal(model, out, *flags):
        assert main(["quantize", str(model), str(out), *map(str, flags)])
        return capsys.readouterr().err.splitlines()[-1]

    out = tmp_path / "out"
    (short := tmp_path / "short.txt").write_text("Too short.")
    odd = tiny_checkpoint(tmp_path / "odd", intermediate_size=72)
    broken = shutil.copytree(source, tmp_path / "broken")
    edit_tensors(broken, **{"model.layers.1.input_layernorm.weight": torch.zeros(128) / 0})
    assert "already exists" in refusal(source, source)
    assert "already exists" in refusal(source, short)
    assert "cannot write" in refusal(source, short / "below")
    assert "has 10 tokens" in refusal(source, out, "--calibration", short)
    assert "gate_proj is 72 by 64" in refusal(odd, out)
    assert "1.input_layernorm.weight is not finite" in refusal(broken, out)
    assert not out.exists()
