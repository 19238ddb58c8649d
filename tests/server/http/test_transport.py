"""Bodies, connections and callers that misbehave."""

import gzip
import json
import random
import threading
import zlib

import pytest

from headrace.server.http import bodies, dispatcher, uploads
from tests.e2e.agents import ANTHROPIC_TOOL, CHAT_TOOL, QUESTION, RESPONSES_TOOL
from tests.e2e.serving import eventually
from tests.server.http.rig import HANG, Rig

PATH = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
DATA = json.dumps(SHORT).encode()
LIMIT = 4 << 20


@pytest.fixture(scope="module")
def impatient(qwen_tokenizer):
    with Rig(qwen_tokenizer, write_timeout_s=0.3, max_connection_age_s=0.2) as rig:
        yield rig


def head(length, more=""):
    return f"POST {PATH} HTTP/1.1\r\nHost: h\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def start(rig, body):
    connection, data = rig.connect(), json.dumps(body).encode()
    connection.sendall(head(len(data)) + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", "Well"])
def test_a_disconnect_cancels(rig, stream, said):
    before, cancelled = len(rig.submitted), rig.failures("CANCELLED")
    rig.script.append(said + HANG)
    with start(rig, {"prompt": "a", "stream": stream}) as connection:
        (request,) = eventually(lambda: rig.submitted[before:])
        if stream and said:
            assert connection.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: request.id in rig.aborted and rig.failures("CANCELLED") == cancelled + 1)


def test_a_full_queue_is_a_429_that_says_when_to_retry(rig):
    rig.script += [HANG] * 8
    with start(rig, {"prompt": "a", "n": 8}):
        eventually(lambda: len(rig.engine.live) == 8)
        with rig.send(PATH, SHORT | {"stream": True}) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        _, body = rig.post("/v1/messages", {"messages": [QUESTION]})
        assert body["error"]["type"] == "rate_limit_error"


def test_while_loading_all_is_503_and_while_draining_only_health(rig, monkeypatch):
    assert rig.post("/health", method="GET")[0] == 200
    monkeypatch.setattr(rig.frontend, "draining", True)
    assert rig.post("/health", method="GET")[0] == 503
    with start(rig, SHORT) as connection, connection.makefile("rb") as reply:
        assert b"Connection: close" in (text := reply.read()) and b"200 OK" in text
    monkeypatch.setattr(rig.frontend, "is_open", False)
    with rig.send(PATH, SHORT) as response:
        assert (response.status, response.headers["Retry-After"]) == (503, "1")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stops_is_dropped(impatient, stream):
    impatient.tokens_at_once, before = 100, len(impatient.submitted)
    ask = {"prompt": "a", "logprobs": 20, "max_tokens": 60_000 if stream else 10_000}
    with start(impatient, ask | {"stream": stream}):
        eventually(lambda: impatient.submitted[before:])
        eventually(lambda: not impatient.http.connections)
        impatient.wait_until_idle()
    assert not stream or impatient.failures("RESOURCE_EXHAUSTED") == 1


def test_a_body_that_stops_coming_is_timed_out(impatient):
    with impatient.connect() as connection:
        connection.sendall(head(100) + b"{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_an_old_connection_is_closed_after_an_answer(impatient):
    with impatient.connect() as connection:
        replies = []

        def ask():
            connection.sendall(b"HEAD /health HTTP/1.1\r\nHost: h\r\n\r\n")
            replies.append(connection.recv(4096))
            return b"Connection: close" in replies[-1]

        eventually(ask)
        assert all(b"200 OK" in reply for reply in replies) and connection.recv(1) == b""


def test_a_body_that_is_too_large_is_refused_unread(rig):
    with rig.connect() as connection:
        connection.sendall(head(LIMIT + 1, "Expect: 100-continue\r\n"))
        assert connection.recv(12) == b"HTTP/1.1 413"
    with rig.connect() as connection:
        connection.sendall(head(len(DATA), "Expect: 100-continue\r\n"))
        assert connection.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(DATA)
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert rig.post(PATH, iter([DATA, b" " * LIMIT]))[0] == 413  # in chunks, with no length
    assert rig.post(PATH, DATA.ljust(LIMIT))[0] == 200


def test_bodies_on_their_way_are_bounded_together_and_keep_no_small_one_out(rig, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_LANE_BYTES", 0)
    with rig.connect() as first, rig.connect() as second:
        first.sendall(head(LIMIT) + b" " * (LIMIT - 1))
        eventually(lambda: rig.http._dispatcher._uploads._held_bytes == LIMIT - 1)
        second.sendall(head(LIMIT) + b"  ")
        assert second.recv(12) == b"HTTP/1.1 429"
        with start(rig, SHORT) as third:
            assert third.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        ("gzip", gzip.compress(DATA), 200),
        ("deflate", zlib.compress(DATA), 200),
        ("gzip", gzip.compress(DATA.ljust(LIMIT + 1)), 413),
        ("gzip", gzip.compress(DATA)[:-4], 400),
        ("gzip", DATA, 400),
        ("br", DATA, 415),
    ],
    ids=["gzip", "deflate", "too-large", "cut", "plain", "unknown"],
)
def test_compressed_bodies(rig, encoding, data, status):
    assert rig.post(PATH, data, headers={"Content-Encoding": encoding})[0] == status


def test_a_large_body_is_parsed_off_the_event_loop(rig, monkeypatch):
    threads, translate = [], dispatcher._GENERATING[PATH]

    def spy(data):
        threads.append(threading.current_thread())
        return translate(data)

    monkeypatch.setitem(dispatcher._GENERATING, PATH, spy)
    rig.post(PATH, DATA), rig.post(PATH, DATA.ljust(1 << 16))
    assert [thread is rig._thread for thread in threads] == [True, False]


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 10**5],
    ids=["empty", "list", "cut", "latin-1", "surrogate", "deep"],
)
def test_a_body_that_is_no_json_object_is_a_400(rig, data):
    assert rig.post(PATH, data)[0] == 400


def test_a_body_of_too_many_parts_is_refused_unparsed_but_text_and_ids_are_no_parts(
    rig, monkeypatch
):
    many = 300_000
    text = '\\\\",:' * many + "\\"
    assert (
        rig.post("/v1/messages", {"messages": [QUESTION], "metadata": text, "max_tokens": 1})[0]
        == 200
    )
    assert "context" in rig.post(PATH, {"prompt": [1] * many})[1]["error"]["code"]
    monkeypatch.setattr(bodies, "parse", None)
    for path, body in [
        ("/v1/messages", {"system": "\\", "tools": [0] * many}),
        (PATH, dict.fromkeys(range(many), 0)),
    ]:
        assert "keys and values" in rig.post(path, body)[1]["error"]["message"]


def test_wrong_routes_and_methods_and_broken_http_log_no_error(rig):
    assert rig.post("/v1/moderations", SHORT)[1]["error"]["code"] == "unknown_url"
    with rig.send(PATH, method="GET") as response:
        assert (response.status, response.headers["Allow"]) == (405, "POST")
    chunked = f"POST {PATH} HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
    for broken in (chunked.encode(), head("many")):
        with rig.connect() as connection:
            connection.sendall(broken)
            assert connection.recv(12).endswith(b" 400")


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "c", "name": "weather", "input": {}}
COMMON = {"model": "mill/m", "seed": 1, "top_k": 2, "logit_bias": {"1": 1}, "stop_token_ids": [1]}
VALID = {
    "/v1/chat/completions": {
        "messages": [QUESTION, {"role": "assistant", "tool_calls": [CALL]}, QUESTION],
        "tools": [CHAT_TOOL],
        "tool_choice": "auto",
        "chat_template_kwargs": {"a": 1},
    },
    PATH: {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "n": 1, "stop": ["a"]},
    "/v1/responses": {
        "input": [QUESTION, {"type": "function_call_output", "call_id": "c", "output": "a"}],
        "tools": [RESPONSES_TOOL],
        "text": {"format": {"type": "text"}},
        "metadata": {},
    },
    "/v1/messages": {
        "messages": [QUESTION, {"role": "assistant", "content": [USE]}, QUESTION],
        "tools": [ANTHROPIC_TOOL],
        "tool_choice": {"type": "auto"},
        "system": "a",
    },
}


@pytest.mark.parametrize("path", VALID)
def test_no_value_in_any_place_is_a_server_error(rig, path):
    draw, statuses = random.Random(0), set()
    odd = [None, True, -1, 2**63, 2**64, -(2**64), 1e308, "", "\ud800", "\0", [], [[]], {}, {"": 0}]
    for _ in range(150):
        body = json.loads(json.dumps(COMMON | VALID[path]))
        holder, key = draw.choice([*places(body)])
        holder[key] = draw.choice(odd)
        rig.script.append("a")
        statuses.add(status := rig.post(path, body)[0])
        assert status in (200, 400, 404), body
    assert statuses >= {200, 400}
