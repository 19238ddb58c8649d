import json
import math

import pytest
import torch
from transformers import AutoTokenizer

from headrace.cli import main
from tests.e2e.serving import Served
from tests.worker.engine import reference_model

OWN_SHAPE = ["--prompt-tokens", "8", "--output-tokens", "4", "--streams", "2", "--repeats", "2"]


def test_generate(real, capsys):
    question = ["generate", "What is the capital of France?", "--temperature", "0"]
    assert main([*question, "--target", real.target]) == 0
    assert "Paris" in capsys.readouterr().out


def test_chat_sends_the_history(echo, capsys, monkeypatch, tmp_path):
    (turns := tmp_path / "turns.txt").write_text("first\nsecond\n/clear\nthird\n")
    with turns.open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(["chat", "--system", "s", "--stats", "--target", echo.target]) == 0
    notes = capsys.readouterr().err.splitlines()[1:]
    first, second, third = (int(note[1:].split()[0]) for note in notes)
    assert first == third < second


def test_bench_writes_a_report_and_a_plot(tiny, tmp_path):
    report, plot = tmp_path / "report.json", tmp_path / "plot.svg"
    files = ["--json", str(report), "--plot", str(plot)]
    assert main(["bench", *OWN_SHAPE, *files, "--target", tiny.target]) == 0
    written = json.loads(report.read_text())
    (result,) = written["results"]
    assert (written["version"], result["failures"], len(result["round_s"])) == (1, {}, 2)
    assert "<svg" in plot.read_text()


def test_bench_takes_prompts_from_a_file(tiny, tmp_path, capsys):
    file, report = tmp_path / "prompts.jsonl", tmp_path / "report.json"
    lines = [{"prompt": "é\u2028" * 8, "id": 1}, {"messages": [{"role": "user", "content": "hi"}]}]
    file.write_text(
        "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in lines), "utf-8-sig"
    )
    command = ["bench", "--prompts", str(file), "--output-tokens", "4", "--target", tiny.target]
    assert main([*command, "--requests", "4", "--repeats", "1", "--json", str(report)]) == 0
    (result,) = json.loads(report.read_text())["results"]
    assert (result["workload"]["prompt_tokens"], result["cached_share"]) == (30, 0)
    for text, cause in [
        ('{"prompt": "a"}\n{"prompt": 1}', "line 2: Expected `str | null`"),
        ("a mill", "line 1: JSON is malformed"),
        ('{"text": "a"}', 'line 1: give either "prompt" or "messages"'),
        ('{"prompt": ""}', 'line 1: give either "prompt" or "messages"'),
        (json.dumps({"prompt": "a" * 126}), "line 1 has 126 tokens"),
        ('{"messages": [{"role": "user", "content": [{"type": "file"}]}]}', "1: content of type"),
        ("\n", "has no prompts"),
    ]:
        file.write_text(text)
        assert main(command) != 0
        assert cause in capsys.readouterr().err


def test_perplexity_is_transformers_over_each_window(
    tiny, tiny_folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("headrace.cli.perplexity._PIECE_CHARS", 30)
    text, file = "The wheel turns.\n" * 5 + "é" * 40, tmp_path / "text.txt"
    file.write_text(text, "utf-16", newline="\r\n")
    command = ["perplexity", str(file), "--target", tiny.target]
    assert main([*command, "--context", "50", "--json"]) == 0
    result, model = json.loads(capsys.readouterr().out), reference_model(tiny_folder)
    windows = (
        AutoTokenizer.from_pretrained(tiny_folder).encode(text, return_tensors="pt").split(50, 1)
    )
    losses = torch.cat([model(each, labels=each).loss.repeat(each.numel() - 1) for each in windows])
    assert result["tokens"] == len(losses) == 161
    assert result["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-4)

    assert main([*command, "--context", "129"]) == 2
    assert main([*command, "--max-tokens", "1"]) == 2
    *_, too_long, too_short = capsys.readouterr().err.splitlines()
    assert "2 to 128" in too_long and "too few tokens" in too_short


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["serve"], "give MODEL"),
        (["serve", "m", "--port", "70000"], "--port must be an integer"),
        (["serve", "m", "--block-size", "5"], "one of 8, 16, 32"),
        (["bench", "--workload", "Z"], "ABCDEFGHP"),
        (["bench", "--json", "no/such/folder.json"], "cannot write"),
        (["profile", "m", "--new-tokens", "600"], "exceed --context"),
        (["perplexity", "no/such.txt"], "cannot read no/such.txt"),
        (["quantize", "m", "out", "--bits", "5"], "choose from 4, 3, 2"),
        (["quantize", "m", "out", "--calibration-tokens", "5"], "at least 256"),
        (["generate", ""], "empty"),
    ],
)
def test_a_mistake_takes_one_line(capsys, argv, cause):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_bad_variable_is_named(capsys, monkeypatch):
    monkeypatch.setenv("HEADRACE_PORT", "tcp://service:50051")  # as Kubernetes sets it
    monkeypatch.setenv("HEADRACE_MAX_RUNNING", "many")
    assert main(["serve", "m"]) == 2
    assert "HEADRACE_MAX_RUNNING must be" in capsys.readouterr().err


def test_variables_that_nothing_reads_are_warned_of(tmp_path):
    def warnings(variables):
        env = {f"HEADRACE_{name}": value for name, value in variables.items()}
        with Served(tmp_path / "no-model", wait=False, env=env) as server:
            server.wait_for_exit()
        return [line["message"] for line in server.logs(level="warning")]

    ours = {"MAX_RUNNING": "4", "TARGET": "mill:50051", "TOKEN": "s3cret"}
    link = "tcp://service:50051"
    of_kubernetes = {
        **dict.fromkeys(["PORT", "PORT_50051_TCP", "GATEWAY_PORT"], link),
        **dict.fromkeys(["SERVICE_HOST", "GATEWAY_SERVICE_HOST", "PORT_50051_TCP_ADDR"], "service"),
        **dict.fromkeys(["SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT_50051_TCP_PORT"], "50051"),
    }
    assert warnings(ours | of_kubernetes) == []
    assert warnings({"MAX_RUNING": "4", "PORT": "8000", "XYZ": "s3cret"}) == [
        "HEADRACE_MAX_RUNING is not a setting, and is ignored; did you mean HEADRACE_MAX_RUNNING?",
        "HEADRACE_PORT is not a setting, and is ignored; did you mean HEADRACE_GRPC_PORT?",
        "HEADRACE_XYZ is not a setting, and is ignored",
    ]
