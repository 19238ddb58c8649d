import contextlib
import fcntl
import json
import os
import resource
import signal
import threading
import tracemalloc

import pytest
from grpc import StatusCode

from headrace.batch.backlog import Backlog
from headrace.batch.output import Output
from headrace.client import Client
from tests.checkpoints import real_checkpoint
from tests.client.scripted_server import ScriptedServer, answer, fail
from tests.e2e.batches import CHAT, COMPLETIONS, RESPONSES, Files, line
from tests.e2e.serving import Served, eventually

LARGE = os.environ.get("HEADRACE_TEST_LARGE") == "1"
HELLO = [{"role": "user", "content": "Grüße 🌊\u2028"}]


@pytest.fixture
def files(tmp_path, echo):
    return Files(tmp_path, echo.target)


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
    files.check_against_http(echo, bodies)
    assert sum(each["error"] is None for each in files.results) == 10


def test_a_prompts_logprobs_and_a_prompt_too_long_are_as_over_http(tmp_path, real):
    scoring = {"prompt": ["a 🌊", "The mill"], "echo": True, "logprobs": 0, "max_tokens": 0, "n": 2}
    bodies = [(COMPLETIONS, scoring), (COMPLETIONS, {"prompt": [5] * 2000})]
    files = Files(tmp_path, real.target)
    files.check_against_http(real, bodies)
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
    *_, hint, summary = capsys.readouterr().err.splitlines()
    assert hint.startswith("14 of those are errors")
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


def test_an_in_that_is_no_batch_is_refused(files, capsys, monkeypatch):
    assert files.run() == 2 and "cannot read" in capsys.readouterr().err
    assert files.run(["id,prompt", "a,hi"]) == 2 and "no line of" in capsys.readouterr().err
    files.source.write_text(line("a") + "\n" + line("é"), "latin-1")
    assert files.run() == 2 and "line 2, is not UTF-8" in capsys.readouterr().err
    monkeypatch.setattr("headrace.batch.backlog._MAX_LINE_MIB", 1)
    assert files.run([line("a"), "", "x" * (2 << 20)]) == 2
    assert "line 3, is over 1 MiB" in capsys.readouterr().err
    assert files.run([]) == 0 and files.results == []


def test_a_second_run_at_once_is_refused(files, capsys):
    with files.out.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert files.run([line("a")]) == 1
    assert "another run is writing" in capsys.readouterr().err and files.results == []


def test_a_full_disk_leaves_whole_lines(files, capsys):
    ids, limits = [*map(str, range(30))], resource.getrlimit(resource.RLIMIT_FSIZE)
    assert files.run([line(ids[0])]) == 0
    files.write(map(line, ids))
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        status = files.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "cannot write" in capsys.readouterr().err
    assert 1 < len(files.results) < 30 and files.run() == 0
    files.check_answers(ids)


def test_a_fault_of_the_server_is_written_for_no_line(tmp_path):
    with ScriptedServer() as server:
        files = Files(tmp_path, server.target)
        for code in (StatusCode.UNAUTHENTICATED, StatusCode.NOT_FOUND):
            server.script = [fail(code)]
            assert files.run([line("a")]) == 1 and files.results == []
        server.script = [*[fail(StatusCode.RESOURCE_EXHAUSTED, pushback_ms=1)] * 12, answer]
        assert files.run() == 0 and [each["error"] for each in files.results] == [None]


def test_an_adapter_that_has_gone_stops_this_run_and_the_next(tmp_path, capsys):
    def then_gone(server, request, context):
        server.script = [fail(StatusCode.NOT_FOUND)] * 9
        return answer(server, request, context)

    with ScriptedServer() as server:
        server.load.max_running, server.load.max_waiting = 1, 0
        server.script, files = [then_gone], Files(tmp_path, server.target)
        for _ in range(2):
            assert files.run(line(id, prompt="x", model="sql") for id in "ab") == 1
            assert [each["custom_id"] for each in files.results] == ["a"]
            assert "no longer has the model 'sql'" in (said := capsys.readouterr().err)
        assert "has answers of 'sql', which the server lacks" in said


def test_memory_does_not_grow_with_in(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.batch.backlog._CHUNK_BYTES", 1 << 14)
    files = Files(tmp_path, "")
    files.write(line(f"{id:3000}", prompt="x" * 3000) for id in range(300))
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
    assert count == 300 and peak < files.source.stat().st_size / 4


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
