"""Runs real `headrace serve` processes for tests and benchmarks.

with Served(folder, max_running=4) as server:
    server.stub.Generate(GenerateRequest(text="hello"))
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.v1.inference_pb2_grpc import InferenceServiceStub

ROOT = Path(__file__).parents[2]
SOURCES = [ROOT, *(ROOT / name for name in ("proto", "scheduler", "worker", "client"))]
# Only a hang should reach this, even on a busy machine.
PATIENCE_S = 120

_direct_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(condition, patience_s=PATIENCE_S):
    """Polls `condition` until it gives something true, and returns that."""
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def require_tool(name):
    """The path of an outside program."""
    return shutil.which(name) or lacking(name)


def lacking(what):
    """Skips the test, unless tools are required."""
    missing = pytest.fail if os.environ.get("HEADRACE_REQUIRE_TOOLS") == "1" else pytest.skip
    missing(f"not installed: {what}")


class Served:
    """A server on free ports. `flags` are settings by field name, such as `max_waiting=2`.

    `with` waits until it is ready, unless `wait` is false, and kills it afterwards. With
    `echo_step_s`, the worker is tests/e2e/echo_worker.py and takes that long for a step.
    `worker` names another module to run as the worker.
    """

    def __init__(self, model, *, wait=True, echo_step_s=None, worker=None, env=None, **flags):
        self._wait = wait
        self.lines = []  # stderr of all three processes
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        paths = [*map(str, SOURCES), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**inherited, "PYTHONPATH": os.pathsep.join(paths), **(env or {})}
        module = "headrace.cli"
        if echo_step_s is not None:
            worker, env["ECHO_STEP_S"] = "tests.e2e.echo_worker", str(echo_step_s)
        if worker:
            module, env["WORKER_MODULE"] = "tests.e2e.other_worker", worker
        flags = {"port": 0, "metrics_port": 0, "device": "cpu", "drain_notice_s": 0, **flags}
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, "serve", str(model), *map(_flag, flags.items())],
            env=env,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._reader.start()
        self._channels = []

    def __enter__(self):
        try:
            if self._wait:
                self.wait_for_log("ready")
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *error):
        self.kill()

    @property
    def target(self):
        """HOST:PORT of gRPC."""
        return self.wait_for_log("listening")["grpc"]

    @property
    def http_target(self):
        """HOST:PORT of /metrics and the probes."""
        return self.wait_for_log("listening")["http"]

    @property
    def url(self):
        """Of the HTTP APIs, if the server has `http_port`."""
        return self.wait_for_log("listening")["url"]

    @property
    def stub(self):
        if not self._channels:
            self.channel()
        return InferenceServiceStub(self._channels[0])

    def channel(self, credentials=None, options=()):
        """A connection of its own, which is closed with the server."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
        if credentials:
            self._channels.append(grpc.secure_channel(self.target, credentials, options))
        else:
            self._channels.append(grpc.insecure_channel(self.target, options))
        return self._channels[-1]

    def get(self, path):
        """The status and the body of an HTTP call."""
        return _fetch(_direct_http, f"http://{self.http_target}{path}")

    def post(self, path, body, headers=None, tls=None):
        """The status and the body of a call to the HTTP APIs. `tls` is an SSLContext."""
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers or {})
        direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        return _fetch(urllib.request.build_opener(*direct) if tls else _direct_http, request)

    def metric(self, name, **labels):
        """The sum of the samples that have this name, less `headrace_`, and these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name.removeprefix("headrace_") == name
            and labels.items() <= sample.labels.items()
        ]
        assert values, f"there is no metric {name} with {labels}"
        return sum(values)

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        eventually(lambda: not any(map(self.metric, gauges)))

    def logs(self, message=None, **fields):
        """The JSON log lines so far that have this message and these fields."""
        wanted = fields if message is None else {"message": message, **fields}
        lines = (json.loads(line) for line in [*self.lines] if line.startswith("{"))
        return [line for line in lines if wanted.items() <= line.items()]

    def wait_for_log(self, message=None, **fields):
        def look():
            running = self._reader.is_alive()
            found = self.logs(message, **fields)
            assert found or running, "the server has ended:\n" + "".join(self.lines)
            return found

        return eventually(look)[0]

    def child(self, name):
        """The psutil.Process of the "worker" or the "scheduler"."""
        children = psutil.Process(self.process.pid).children
        return eventually(lambda: [c for c in children() if _runs(c, name)])[0]

    def wait_for_exit(self):
        """The server's exit status, once its children have gone too."""
        status = self.process.wait(PATIENCE_S)
        self._reader.join(PATIENCE_S)
        assert not self._reader.is_alive(), "a child has outlived the server"
        return status

    def kill(self):
        for channel in self._channels:
            channel.close()
        if self._reader.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.wait_for_exit()

    def _read_stderr(self):
        with self.process.stderr as stderr:
            for line in stderr:
                self.lines.append(line)


def _fetch(opener, request):
    try:
        reply = opener.open(request, timeout=PATIENCE_S)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def _flag(item):
    name, value = item[0].replace("_", "-"), item[1]
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


def _runs(process, name):
    return any(word.endswith(name) for word in process.cmdline())


def failure(call):
    """The status and the message with which a call, or the reading of its stream, must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        call() if callable(call) else list(call)
    return caught.value.code().name, caught.value.details()
