"""The release's client, routes and metrics, against today's server."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pynvml
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.serving import ROOT, SOURCES
from tests.promises.released import RELEASED, recorded


@pytest.mark.parametrize("client", ["released", "today's"])
def test_an_old_program_gets_the_old_answers(server, tmp_path, client):
    home, paths = ROOT, SOURCES
    if client == "released":
        home, paths = tmp_path, [tmp_path]
        with zipfile.ZipFile(next(RELEASED.glob("*.whl"))) as wheel:
            wheel.extractall(tmp_path)
    answer = recorded("answers.json")["int4"]
    program = [Path(__file__).with_name("old_program.py"), server.target, answer["prompt"]]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    got = json.loads(subprocess.check_output([sys.executable, *program], env=env))
    assert all(Path(file).is_relative_to(home) for file in got.pop("imported"))
    assert got == {
        "model": ["tiny", 260, 257],
        "draining": False,
        "prompt": answer["prompt"],
        "chat": "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n",
        **dict.fromkeys(["generated", "streamed", "streamed_async"], answer["token_ids"]),
        "ending": ["FINISH_REASON_LENGTH", 12],
        "sampled_tokens": 3,
        "refusal": "INVALID_ARGUMENT",
    }


@pytest.mark.parametrize("route", ["/metrics", "/healthz", "/readyz"])
def test_the_routes_answer(server, route):
    assert server.get(route)[0] == 200


def missing_series(name, exposition):
    """A series may gain labels, and a histogram may have other buckets."""
    series = [
        {family.type, sample.name, *sample.labels, *map("=".join, sample.labels.items())}
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    ]
    promised = (RELEASED / name).read_text().splitlines()
    return [line for line in promised if not any(set(line.split()) <= each for each in series)]


def test_the_metrics_keep_their_names_types_and_labels(server):
    assert missing_series("metrics.txt", server.get("/metrics")[1]) == []


def test_so_do_those_of_a_gpu(monkeypatch):
    from headrace.server.telemetry.gpu_metrics import (
        GpuCollector,  # a server makes it only on a GPU
    )

    class Reading(int):
        used = total = gpu = 1

    for name in dir(pynvml):
        if name.startswith(("nvmlInit", "nvmlDevice")):
            monkeypatch.setattr(pynvml, name, lambda *_: Reading(1))
    registry = CollectorRegistry()
    registry.register(GpuCollector("headrace_", "tiny", "GPU-0"))
    assert missing_series("gpu_metrics.txt", generate_latest(registry).decode()) == []
