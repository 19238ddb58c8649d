"""What the release stored still opens, and a report still has what its readers expect."""

import contextlib
import json

import msgspec
import pytest

from headrace.cli import main
from headrace.client import Client
from tests.e2e.serving import Served
from tests.promises.released import RELEASED, recorded

ANSWERS = recorded("answers.json")


@pytest.mark.parametrize("name", ANSWERS)
def test_a_quantized_checkpoint_gives_the_same_answer(server, name):
    then, greedy = ANSWERS[name], {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    with contextlib.ExitStack() as stack:
        if name != "int4":
            server = stack.enter_context(Served(RELEASED / name, kv_blocks=16))
        client = stack.enter_context(Client(server.target))
        now = client.generate(then["prompt"], prompt_logprobs=True, **greedy)
    assert now.token_ids == then["token_ids"]
    assert list(now.prompt_logprobs) == pytest.approx(then["prompt_logprobs"], abs=1e-4)


def leaves(value, path=()):
    """The JSON value's scalars, by their paths."""
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, each in children for at, leaf in leaves(each, (*path, key)).items()}


def test_a_report_keeps_its_version_and_its_fields(server, tmp_path):
    shape = ["--prompt-tokens", "8", "--output-tokens", "4", "--streams", "2", "--repeats", "2"]
    file = tmp_path / "report.json"
    assert main(["bench", *shape, "--json", str(file), "--target", server.target]) == 0
    then, now = leaves(recorded("report.json")), leaves(json.loads(file.read_text()))
    assert then.keys() <= now.keys()
    for path, value in then.items():
        if path[0] in ("version", "sampling") or "workload" in path:
            assert now[path] == value, path
        elif not any(str(key).endswith("_ms") for key in path):  # a timing may be null
            assert type(now[path]) is type(value), path


def test_a_tuning_file_is_found_and_read_whole(monkeypatch):
    # A server reads this file only on a Hopper card, so this calls the worker's reader.
    from headrace.worker.backends.cuda.tuning import read_tuning, tuning_path
    from headrace.worker.loading.config import read_spec

    monkeypatch.setenv("XDG_CACHE_HOME", str(RELEASED / "cache"))
    config = read_spec(RELEASED / "int4")
    path = tuning_path(config, "NVIDIA H100 80GB HBM3")
    read = json.loads(msgspec.json.encode(read_tuning(config, path)))
    assert leaves(json.loads(path.read_text())).items() <= leaves(read).items()
