import dataclasses
import json

import pytest
import torch
from msgspec.structs import replace

from headrace.cli import main
from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda import tuning
from headrace.worker.kernels.gemm.matvec import Schedule
from headrace.worker.loading.config import read_spec
from headrace.worker.step.pools import Pools
from headrace.worker.tools.breakdown import GAPS, Breakdown, Interval, attribute
from tests.bench.shapes import shape_fields
from tests.checkpoints import tiny_checkpoint

# As version 1 writes it. Every later release must read this.
STORED = {
    "version": 1,
    "schedules": {
        tokens: {
            **dict.fromkeys(["qkv", "out", "gate_up", "down"]),
            "head": {"split": 1, "stage_units": 2, "lead_kib": 25, "l2_kib": 80},
        }
        for tokens in ("8", "16")
    },
    "attention": "flashinfer",
    "attention_part_tokens": 256,
}


def test_a_stored_tuning_reads_back_whole(tiny_folder, tmp_path):
    (path := tmp_path / "tuning.json").write_text(json.dumps(STORED))
    read = tuning.read_tuning(read_spec(tiny_folder), path)
    assert read.schedules[16]["head"] == Schedule(1, 2, 25, 80)
    tuning.write_tuning(read, path)
    assert json.loads(path.read_text()) == STORED


def test_a_tuning_that_cannot_be_used_is_refused_by_name(tiny_folder, tmp_path):
    spec, path = read_spec(tiny_folder), tmp_path / "tuning.json"
    good = tuning.default_tuning(spec)
    too_split = {tokens: {**each, "out": Schedule(8, 1)} for tokens, each in good.schedules.items()}
    for change in [{"version": 2}, {"schedules": {}}, {"schedules": too_split}]:
        tuning.write_tuning(replace(good, **change), path)
        with pytest.raises(StartupError, match=r"tuning\.json: .* run `headrace tune` again"):
            tuning.read_tuning(spec, path)


def real_spec(folder, shape):
    (folder / "config.json").write_text(json.dumps(shape_fields(shape)))
    return read_spec(folder)


@pytest.mark.parametrize("shape", ["4b", "27b", "35b-a3b", "35b-a3b-fp8"])
def test_every_product_of_the_real_hybrids_has_a_schedule(tmp_path, shape):
    schedules = tuning.default_tuning(real_spec(tmp_path, f"qwen3.5-{shape}")).schedules
    assert all(each and all(each.values()) for each in schedules.values())


def test_a_checkpoint_that_leaves_matrices_dense_has_its_own_tuning(tmp_path):
    whole = real_spec(tmp_path, "qwen3.5-35b-a3b-fp8")
    partly = whole.with_layers(
        lambda layer: dataclasses.replace(layer, unquantized=frozenset({"qkv"}))
    )
    assert tuning.default_tuning(whole) != tuning.default_tuning(partly)
    assert tuning.tuning_path(whole, "H100") != tuning.tuning_path(partly, "H100")


def test_a_hybrids_mixers_are_charged_their_own_bytes(tmp_path):
    spec = real_spec(tmp_path, "qwen3.5-4b")
    pools = Pools(spec, 16, torch.bfloat16, torch.device("meta"))
    assert pools.bytes_per_layer(3, 1000) == (3 * 1000 * 4096, 3 * 2 * (2048 + 64) * 1024)


def test_overlapping_kernels_and_gaps_add_up_to_the_step(tmp_path):
    spans = [Interval("a", 0, 4), Interval("b", 1, 7), Interval("a", 9, 10), Interval("b", 9.5, 12)]
    assert ("a", 2, 5, 10) in attribute(spans, steps=1, known_bytes={"a": 5})
    kernels = attribute(spans, steps=2, known_bytes={"a": 5})
    assert sorted(kernels) == [(GAPS, 0.5, 1, None), ("a", 1, 2.5, 5), ("b", 1, 2.5, None)]
    limits = {"bytes_per_s": 4, "flops_per_s": 1}
    breakdown = Breakdown(kernels=kernels, step_s=6, step_bytes=6, step_flops=1, **limits)
    assert "25% of the roofline" in breakdown.table()
    breakdown.plot(tmp_path / "plot.svg")


@pytest.mark.needs_gpu
@pytest.mark.hopper
def test_profile_runs_what_tune_stored(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("headrace.worker.tools.tune._CHOICES", {"l2_kib": [0]})
    folder = str(tiny_checkpoint(tmp_path / "model", dtype="bfloat16", head_dim=128))
    assert main(["tune", folder]) == 0
    (stored,) = tmp_path.glob("headrace/tuning/*.json")
    trace, plot = tmp_path / "trace.json", tmp_path / "plot.png"
    assert main(["profile", folder, "--rows", "3", "--trace", str(trace), "--plot", str(plot)]) == 0
    printed = capsys.readouterr()
    assert f"tuned by {stored}" in printed.err and "of the roofline" in printed.out
    assert json.loads(trace.read_text())["traceEvents"] and plot.stat().st_size
