"""A server that stops loses no call, and waits for nobody who is not worth it."""

import collections
import contextlib
import http.client
import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from headrace.client import Client, HeadraceError, build_request
from headrace.v1 import inference_pb2 as api
from tests.e2e.serving import Served, eventually

CALLERS = 32
SHORT = build_request([70], max_tokens=4)
# The drain's timeout is beyond the tests' patience, so a drain that waits for it fails them.
BUSY = {"echo_step_s": 0.001, "max_running": 64, "drain_timeout_s": 600, "http_port": 0}
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


HTTP_STATUSES = {200: "OK", 503: "UNAVAILABLE"}


class HttpCaller(threading.local):
    """Keeps a connection for each thread, as a client's pool does, and never retries."""

    def __init__(self, server, stream):
        self.connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        self.stream = stream

    def send(self, **fields):
        body = {"prompt": [70], "max_tokens": 4, "stream": self.stream, **fields}
        self.connection.request("POST", "/v1/completions", json.dumps(body))
        return self.connection.getresponse()

    def __call__(self):
        is_new = self.connection.sock is None
        try:
            response = self.send()
        except ConnectionError:
            self.connection.close()
            time.sleep(0.01)
            # A connection that the port did not accept before it closed has lost nothing.
            return "UNAVAILABLE" if is_new else "HUNG_UP"
        failed_late = b'"error"' in response.read()
        return (
            "UNAVAILABLE"
            if failed_late and response.status == 200
            else HTTP_STATUSES[response.status]
        )


@contextlib.contextmanager
def busy_callers(*calls):
    """Makes one call after another, whatever the status. Yields a list of the statuses."""
    statuses, done = [], threading.Event()

    def keep_calling(call):
        while not done.is_set():
            try:
                result = call()
                statuses.append(result if isinstance(call, HttpCaller) else "OK")
            except grpc.RpcError as error:
                statuses.append(error.code().name)
                done.wait(0.01)
            except HeadraceError as error:
                statuses.append(error.code.name)

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(keep_calling, calls[n % len(calls)]) for n in range(CALLERS)]
        try:
            eventually(lambda: len(statuses) > 4 * CALLERS)
            yield statuses
        finally:
            done.set()
        for caller in callers:
            caller.result()


def stop_under_load(folder, stop):
    """How often each status came, and the server's exit status."""
    with Served(folder, **BUSY) as server:
        stub = server.stub
        calls = (lambda: stub.Generate(SHORT)), (lambda: list(stub.GenerateStream(SHORT)))
        calls += HttpCaller(server, stream=False), HttpCaller(server, stream=True)
        with busy_callers(*calls) as statuses:
            stop(server)
            exit_status = server.wait_for_exit()
            eventually(lambda: statuses[-1] != "OK")
        return collections.Counter(statuses), exit_status


def drain_one_of_two(folder, other):
    """How often each status came. A long answer keeps the draining replica up meanwhile."""
    with (
        Served(folder, **BUSY) as server,
        Client(f"ipv4:{server.target},{other.target}") as client,
    ):
        long = server.stub.GenerateStream(build_request([70], max_tokens=100_000))
        next(long)
        calls = (
            lambda: client.generate([70], max_tokens=4),
            lambda: list(client.stream([70], max_tokens=4)),
        )
        with busy_callers(*calls) as statuses:
            server.wait_for_log("call", status="OK")
            server.process.terminate()
            eventually(lambda: server.stub.GetLoad.future(api.GetLoadRequest()).exception())
            before = len(statuses)
            eventually(lambda: len(statuses) > before + 8 * CALLERS)
            assert long.is_active()
            long.cancel()
            assert server.wait_for_exit() == 0
        return collections.Counter(statuses)


@pytest.mark.parametrize(
    ("stop", "exit_status"),
    [
        (lambda server: server.process.terminate(), 0),
        (lambda server: [*map(server.process.send_signal, (signal.SIGTERM, signal.SIGINT))], 0),
        (lambda server: server.child("worker").kill(), 1),
    ],
    ids=["drain", "second-signal", "failure"],
)
def test_busy_callers_get_only_ok_and_unavailable(tiny_folder, stop, exit_status):
    statuses, exited = stop_under_load(tiny_folder, stop)
    assert (statuses.keys(), exited) == ({"OK", "UNAVAILABLE"}, exit_status)


def test_with_retries_and_a_second_replica_they_get_only_ok(tiny_folder):
    with Served(tiny_folder, **BUSY) as other:
        assert drain_one_of_two(tiny_folder, other).keys() == {"OK"}


def test_a_drain_lets_http_streams_finish_and_ends_those_that_outlast_it(tiny_folder):
    with Served(tiny_folder, **BUSY | {"drain_timeout_s": 3}) as server:
        callers = [HttpCaller(server, stream=True) for _ in range(2)]
        endless, short = callers[0].send(max_tokens=100_000), callers[1].send(max_tokens=100)
        server.process.terminate()
        assert short.read().endswith(b"data: [DONE]\n\n")
        eventually(lambda: HttpCaller(server, stream=False)() == "UNAVAILABLE")
        assert b"the server has shut down" in endless.read().splitlines()[-2]
        assert server.wait_for_exit() == 0 and not server.logs(level="error")


def test_a_caller_that_never_waits_does_not_hold_a_drain_open(tiny_folder):
    with Served(tiny_folder, **BUSY) as server:
        calls = [server.stub.Generate.future(SHORT)]
        calls[0].result()
        server.process.terminate()
        eventually(
            lambda: calls.append(server.stub.Generate.future(SHORT)) or server.process.poll() == 0
        )


def test_the_timeout_also_ends_calls_that_wait_for_the_tokenizer(tiny_folder):
    with Served(tiny_folder, echo_step_s=0, drain_timeout_s=0) as server:
        large = api.TokenizeRequest(text="a mill, " * 50_000)
        calls = [server.stub.Tokenize.future(large) for _ in range(100)]
        server.wait_for_log("call", status="OK")
        server.process.terminate()
        endings = {(call.code().name, call.details()) for call in calls if call.exception()}
        assert endings == {("UNAVAILABLE", "the server has shut down")}
        assert server.wait_for_exit() == 0 and not server.logs(level="error")


@pytest.mark.parametrize("hangs_up", [False, True])
def test_readers_that_have_stopped_hold_no_drain_and_log_no_error(tiny_folder, hangs_up):
    with Served(tiny_folder, echo_step_s=0, write_timeout_s=1, drain_timeout_s=600) as server:
        channel = server.channel(options=SMALL_WINDOW)
        server.stub.GetLoad(api.GetLoadRequest())  # by now the server knows the window
        endless = server.stub.GenerateStream(build_request([70], ignore_eos=True, logprobs=20))
        # Called as a stream, a unary method's answer is not read either.
        generate = channel.unary_stream("/headrace.v1.InferenceService/Generate")
        whole = generate(build_request([70], max_tokens=1000, logprobs=20).SerializeToString())
        server.wait_for_log("call", status="RESOURCE_EXHAUSTED")
        server.wait_for_log("call", method="Generate", status="OK")
        if hangs_up:
            endless.cancel(), whole.cancel()
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert not server.logs(level="error") and "Traceback" not in "".join(server.lines)


def test_a_drain_waits_for_a_slow_reader_of_a_finished_answer(tiny_folder):
    with Served(tiny_folder, echo_step_s=0, write_timeout_s=600) as server:
        channel = server.channel(options=SMALL_WINDOW)
        server.stub.GetLoad(api.GetLoadRequest())
        generate = channel.unary_stream("/headrace.v1.InferenceService/Generate")
        whole = generate(build_request([70], max_tokens=1000, logprobs=20).SerializeToString())
        server.wait_for_log("call", method="Generate", status="OK")
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        (answer,) = map(api.GenerateResponse.FromString, whole)
        assert len(answer.token_ids) == 1000 and server.wait_for_exit() == 0
