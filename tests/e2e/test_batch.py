import contextlib
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc

import pytest
from grpc import StatusCode

from headrace.batch.backlog import Backlog
from headrace.batch.output import Output
from headrace.cli import main
from headrace.client import Client
from tests.checkpoints import real_checkpoint
from tests.client.scripted_server import ScriptedServer, answer, fail
from tests.e2e.serving import SOURCES, Served, eventually

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
LARGE = os.environ.get("HEADRACE_TEST_LARGE") == "1"
HELLO = [{"role": "user", "content": "Grüße 🌊\u2028"}]


def line(id, url=COMPLETIONS, **body):
    body = body or {"prompt": f"about {id}", "max_tokens": 8}
    fields = {"custom_id": id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


class Files:
    def __init__(self, folder, target):
        self.source, self.out, self.target = folder / "in.jsonl", folder / "out.jsonl", target

    @property
    def command(self):
        return ["batch", str(self.source), str(self.out), "--target", self.target]

    def write(self, lines):
        self.source.write_text("".join(each + "\n" for each in lines))

    def run(self, lines=None):
        if lines is not None:
            self.write(lines)
        return main(self.command)

    def start(self, **options):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, SOURCES))}
        command = [sys.executable, "-m", "headrace.cli", *self.command]
        return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, **options)

    def wait_for(self, count):
        eventually(lambda: self.out.exists() and self.out.read_bytes().count(b"\n") >= count)

    @property
    def results(self):
        return [*map(json.loads, self.out.read_text().splitlines())]

    def check_answers(self, ids):
        """Each id is there once, with the answer to its own prompt."""
        results = self.results
        assert sorted(each["custom_id"] for each in results) == sorted(ids)
        for each in results:
            assert each["error"] is None
            text = each["response"]["body"]["choices"][0]["text"]
            assert text.startswith(f"about {each['custom_id']}")


@pytest.fixture
def files(tmp_path, echo):
    return Files(tmp_path, echo.target)


def steady(value):
    """Less what differs from call to call."""
    if isinstance(value, dict):
        varying = ("id", "created", "created_at", "cached_tokens")
        return {key: key in varying or steady(each) for key, each in value.items()}
    return [*map(steady, value)] if isinstance(value, list) else value


def test_a_line_gets_the_body_that_http_gives(files, echo):
    ids = {"return_token_ids": True}
    bodies = [
        (CHAT, {"messages": HELLO, "max_tokens": 60, "n": 3}),
        (CHAT, {"messages": HELLO, "max_tokens": 50, "ignore_eos": True, "stop": "ü", **ids}),
        (CHAT, {"messages": HELLO, "max_tokens": 50, "ignore_eos": True, "logprobs": True}),
        (CHAT, {"messages": HELLO, "max_tokens": 2, "logprobs": True, "top_logprobs": 5}),
        (COMPLETIONS, {"prompt": "🌊 mill"}),
        (COMPLETIONS, {"prompt": [[700, 701], [2, 702]], "n": 2, "stop_token_ids": [701], **ids}),
        (COMPLETIONS, {"prompt": ["a 🌊", "b"], "n": 2, "logprobs": 2, **ids}),
        (COMPLETIONS, {"prompt": ["a 🌊", "b"], "n": 2, "echo": True}),
        (COMPLETIONS, {"prompt": [1, 700], "echo": True, "max_tokens": 0}),
        (RESPONSES, {"input": "hi", "max_output_tokens": 5, "metadata": {"a": "b"}}),
        (CHAT, {"messages": HELLO, "temperature": -1}),
        (CHAT, {"messages": HELLO, "model": "chat.gpt"}),
        (CHAT, {"messages": HELLO, "audio": {}}),
        (COMPLETIONS, {"prompt": ["fine", ""]}),
        (COMPLETIONS, {"prompt": "fine", "n": 1000}),
        (RESPONSES, {"input": "hi", "background": True}),
    ]
    assert files.run(line(str(at), url, **body) for at, (url, body) in enumerate(bodies)) == 0
    check_against_http(files, echo, bodies)
    assert sum(each["error"] is None for each in files.results) == 10


def check_against_http(files, server, bodies, same=steady):
    results = {int(each["custom_id"]): each["response"] for each in files.results}
    for index, (url, body) in enumerate(bodies):
        status, text = server.post(url, body)
        ours = results[index]
        assert (ours["status_code"], same(ours["body"])) == (status, same(json.loads(text))), body


def test_a_prompts_logprobs_and_a_prompt_too_long_are_as_over_http(tmp_path, real):
    def rounded(value):
        return steady(json.loads(json.dumps(value), parse_float=lambda _: "a float"))

    scoring = {"prompt": ["a 🌊", "The mill"], "echo": True, "logprobs": 0, "max_tokens": 0, "n": 2}
    bodies = [(COMPLETIONS, scoring), (COMPLETIONS, {"prompt": [5] * 2000})]
    files = Files(tmp_path, real.target)
    assert files.run(line(str(at), url, **body) for at, (url, body) in enumerate(bodies)) == 0
    check_against_http(files, real, bodies, rounded)
    assert "context_length_exceeded" in files.out.read_text()


def test_each_bad_line_gets_an_error_once_and_the_rest_go_on(files, capsys):
    lines = [
        line("a"),
        "",
        '{"custom_id": "cut", "url',
        line("a"),
        line("a", prompt="another"),
        '{"url": "/v1/completions", "body": {"prompt": "x"}}',
        line(7),
        line("url", "/v1/images"),
        line("stream", prompt="x", stream=True),
        line("get").replace("POST", "GET"),
        line("extra").replace('"method"', '"max_tokens": 1, "method"'),
        line("large", prompt="x" * (5 << 20)),
        "[]",
        "[]",
        "[" * 100_000,
        line("surrogate", prompt="x").replace('"x"', r'"\ud800"'),
        "  " + line("b"),
    ]
    assert files.run(lines) == 0
    errors = {each["error"]["line"]: each for each in files.results if each["error"]}
    assert {at: (each["custom_id"], each["error"]["code"]) for at, each in errors.items()} == {
        3: (None, "invalid_json_line"),
        4: (None, "duplicate_custom_id"),
        5: (None, "duplicate_custom_id"),
        **dict.fromkeys([6, 7, 13, 14, 15], (None, "invalid_request")),
        8: ("url", "invalid_url"),
        9: ("stream", "invalid_request_error"),
        10: ("get", "invalid_method"),
        11: ("extra", "invalid_request"),
        12: ("large", "invalid_request_error"),
        16: ("surrogate", "invalid_json_line"),
    }
    assert errors[5]["error"]["message"] == "line 1 has the custom_id 'a' too"
    assert errors[12]["response"]["status_code"] == 413
    assert sorted(each["custom_id"] for each in files.results if not each["error"]) == ["a", "b"]
    before = files.out.read_bytes()
    assert files.run() == 0 and files.out.read_bytes() == before
    summary = capsys.readouterr().err.splitlines()[-1]
    assert summary.startswith("16 of 16 lines") and ", 14 failed" in summary


def test_it_resumes_wherever_a_line_was_cut(files):
    assert files.run(map(line, "abc")) == 0
    whole = files.out.read_bytes()
    first = whole.index(b"\n") + 1
    for rest in (
        *(whole[:end] for end in (3, first - 1, first, first + 40)),
        whole[:-9] + bytes(9),
    ):
        files.out.write_bytes(rest)
        assert files.run() == 0
        files.check_answers("abc")
        assert len(rest) < first - 1 or files.out.read_bytes().startswith(whole[:first])


def test_an_out_of_version_1_is_resumed(files):
    stored = [
        {"id": "batch_req_v1_3624766ffc3aaec835608920", "custom_id": "a", "error": None},
        {"id": "batch_req_v1_028ebdda5fcb9253c5fc0455", "custom_id": None, "error": {}},
    ]
    files.out.write_text("\n".join(map(json.dumps, stored)))
    assert files.run(['{"custom_id": "a"}'] * 2) == 0 and files.results == stored


def test_in_may_be_saved_anew_sorted_and_added_to(files):
    assert files.run(map(line, "ab")) == 0
    before = files.out.read_bytes()
    lines = [line("a", prompt="a newer line"), line("c"), line("b"), "\ufeff" + line("a")]
    files.source.write_text("\r\n".join(lines), "utf-16")
    assert files.run() == 0 and files.out.read_bytes().startswith(before)
    duplicate, new = files.results[2:]
    assert (duplicate["error"]["code"], new["custom_id"]) == ("duplicate_custom_id", "c")


def test_a_changed_line_is_refused_until_its_result_is_removed(files, capsys):
    assert files.run([line("a"), line("b", prompt=5)]) == 0
    before = files.out.read_text()
    assert files.run(map(line, "ab")) == 2 and files.out.read_text() == before
    assert "1 of the 2 results, first that on line 1, for 'b'" in capsys.readouterr().err
    files.out.write_text(before.partition("\n")[2])
    assert files.run() == 0
    files.check_answers("ab")


def test_a_file_that_is_not_ours_is_left_alone(files, capsys):
    assert files.run([line("a")]) == 0
    ours = files.out.read_text()
    for text, complaint in [
        ("my notes", "line 1, is not a result"),
        (line("a") + "\n", "line 1, is not a result"),
        (ours[:50] + "\n" + ours, "line 1, is not a result"),
        (ours.replace("req_v1_", "req_"), "line 1, is not a result"),
        (ours.replace("req_v1_", "req_v2_"), "of version 2"),
        (ours * 2, "line 2, repeats"),
    ]:
        files.out.write_text(text)
        assert files.run() == 2 and files.out.read_text() == text
        assert complaint in capsys.readouterr().err
    files.out.unlink(), files.out.hardlink_to(files.source)
    assert files.run() == 2 and "the same file" in capsys.readouterr().err


def test_an_in_that_is_no_batch_is_refused(files, capsys):
    assert files.run() == 2 and "cannot read" in capsys.readouterr().err
    assert files.run(["id,prompt", "a,hi"]) == 2 and "no line of" in capsys.readouterr().err
    files.source.write_text(line("a") + "\n" + line("é"), "latin-1")
    assert files.run() == 2 and "line 2, is not UTF-8" in capsys.readouterr().err
    assert files.run([]) == 0 and files.results == []


def test_a_second_run_at_once_is_refused(files, capsys):
    with files.out.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert files.run([line("a")]) == 1
    assert "another run is writing" in capsys.readouterr().err and files.results == []


def test_a_full_disk_leaves_whole_lines(files):
    files.write(map(line, ids := [*map(str, range(30))]))
    process = files.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000,) * 2))
    assert "cannot write" in process.communicate()[1] and process.returncode == 1
    assert 0 < len(files.results) < 30 and files.run() == 0
    files.check_answers(ids)


@pytest.mark.parametrize("code", [StatusCode.UNAUTHENTICATED, StatusCode.NOT_FOUND])
def test_a_fault_of_the_server_is_written_for_no_line(tmp_path, code):
    with ScriptedServer() as server:
        files = Files(tmp_path, server.target)
        server.script = [fail(code)]
        assert files.run([line("a")]) == 1 and files.results == []
        server.script = [*[fail(StatusCode.RESOURCE_EXHAUSTED, pushback_ms=1)] * 12, answer]
        assert files.run() == 0 and [each["error"] for each in files.results] == [None]


def test_memory_does_not_grow_with_in(tmp_path):
    files = Files(tmp_path, "")
    files.write(line(str(id) * 200, prompt="x" * 10_000) for id in range(3000))
    tracemalloc.start()
    with (
        files.source.open("rb") as source,
        contextlib.closing(Output(files.out)) as output,
        contextlib.closing(Backlog()) as backlog,
    ):
        backlog.read(source, output)
        count = sum(1 for _ in backlog)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < files.source.stat().st_size / 4


def test_a_batch_that_is_killed_twice_has_each_id_once(files):
    ids = [*map(str, range(10_000 if LARGE else 300))]
    files.write(map(line, ids))
    for share in (0.2, 0.6):
        with files.start() as process:
            files.wait_for(share * len(ids))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert files.run() == 0
    files.check_answers(ids)


def test_a_plain_use_over_1500_prompts_loses_none(echo):
    prompts = ([id] for id in range(100, 1600))
    with Client(echo.target, retries=0) as client:
        results = client.generate_many(prompts, max_tokens=2)
        assert [[*each.token_ids] for each in results] == [[id, id] for id in range(100, 1600)]


@pytest.mark.skipif(not LARGE, reason="set HEADRACE_TEST_LARGE=1: it starts three servers")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_two_replicas_are_filled_while_one_restarts(tmp_path, ending):
    flags = {"echo_step_s": 0.02, "max_running": 8, "max_waiting": 8, "queue_timeout_s": 2}
    ids = [*map(str, range(3000))]
    with Served(real_checkpoint(), **flags) as one, Served(real_checkpoint(), **flags) as other:
        files = Files(tmp_path, f"ipv4:{one.target},{other.target}")
        files.write(map(line, ids))
        with files.start() as process:
            threading.Thread(target=process.stderr.read, daemon=True).start()
            eventually(lambda: all(s.metric("num_requests_running") == 8 for s in (one, other)))
            files.wait_for(300)
            one.process.send_signal(ending), one.wait_for_exit()
            with Served(real_checkpoint(), port=one.target.rpartition(":")[2], **flags) as again:
                eventually(lambda: again.metric("num_requests_running") == 8)
                assert process.wait() == 0
    files.check_answers(ids)
