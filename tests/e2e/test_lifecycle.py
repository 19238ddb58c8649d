"""The three processes live and die together, and health means progress."""

import os
import signal

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from headrace.client import build_request
from headrace.v1 import inference_pb2 as api
from tests.e2e.serving import Served, eventually, failure

ENDLESS = build_request([70], ignore_eos=True)
Health = health_pb2.HealthCheckResponse


def streaming(server, request=ENDLESS):
    call = server.stub.GenerateStream(request)
    next(call)
    return call


def last_words(server):
    assert server.wait_for_exit() == 1
    assert "Traceback" not in "".join(server.lines)
    (line,) = server.logs(level="error", process="server")
    return line["message"]


def test_not_serving_until_warm(tiny_folder, tmp_path):
    (hold := tmp_path / "hold").touch()
    with Served(
        tiny_folder, wait=False, echo_step_s=0, env={"ECHO_HOLD_FILE": str(hold)}
    ) as server:
        watch = health_pb2_grpc.HealthStub(server.channel()).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == Health.NOT_SERVING
        assert [server.get(path)[0] for path in ("/healthz", "/readyz", "/health")] == [
            200,
            503,
            503,
        ]
        assert failure(server.stub.GenerateStream(ENDLESS))[0] == "UNAVAILABLE"
        hold.unlink()
        assert next(watch).status == Health.SERVING
        server.process.terminate()
        assert [each.status for each in watch] == [Health.NOT_SERVING]
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        ("worker", signal.SIGKILL, "the worker got signal 9"),
        ("scheduler", signal.SIGKILL, "the scheduler got signal 9"),
        ("worker", signal.SIGSTOP, "the worker is stuck"),
        ("scheduler", signal.SIGSTOP, "the scheduler is stuck"),
    ],
)
def test_a_dead_or_stuck_child_ends_everything(tiny_folder, victim, number, cause):
    with Served(tiny_folder, max_running=1, step_timeout_s=2) as server:
        child = server.child(victim)
        calls = [streaming(server), server.stub.GenerateStream(ENDLESS)]
        child.send_signal(number)
        assert [failure(call)[0] for call in calls] == ["UNAVAILABLE"] * 2
        assert cause in last_words(server)


def test_the_children_die_with_the_server_even_if_stopped(tiny_folder):
    with Served(tiny_folder) as server:
        worker, call = server.child("worker"), streaming(server)
        worker.suspend()
        server.process.kill()
        assert failure(call)[0] == "UNAVAILABLE"
        assert server.wait_for_exit() == -signal.SIGKILL


def test_sigterm_to_the_whole_group_drains(tiny_folder):
    with Served(tiny_folder, echo_step_s=0.01, drain_notice_s=2) as server:
        call = streaming(server, build_request([70], max_tokens=350))
        os.killpg(server.process.pid, signal.SIGTERM)
        eventually(lambda: server.get("/readyz")[0] == 503)
        assert server.get("/health")[0] == 503
        assert server.stub.GetLoad(api.GetLoadRequest()).draining
        assert server.stub.Generate(build_request([71], max_tokens=1)).token_ids == [71]
        assert list(call)[-1].usage.output_tokens == 350
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize(("signals", "timeout_s"), [(2, 600), (1, 0.5)])
def test_a_second_signal_or_the_timeout_ends_a_drain(tiny_folder, signals, timeout_s):
    with Served(tiny_folder, echo_step_s=0.01, drain_timeout_s=timeout_s) as server:
        call = streaming(server)
        for _ in range(signals):
            server.process.terminate()
            server.wait_for_log(requests=1)
        assert failure(call)[0] == "UNAVAILABLE"
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize("flag", ["port", "metrics_port"])
def test_a_taken_port_fails_in_one_line(tiny, tiny_folder, flag):
    port = (tiny.target if flag == "port" else tiny.http_target).rpartition(":")[2]
    with Served(tiny_folder, wait=False, **{flag: port}) as server:
        assert f"(--{flag.replace('_', '-')})" in last_words(server)
        assert len(server.lines) == 1


def test_the_workers_refusal_reaches_the_operator(tiny_folder):
    with Served(tiny_folder, wait=False, max_model_len=4096) as server:
        assert "beyond the model's context of 2048" in last_words(server)


def test_keepalive_pings_and_old_connections_break_no_stream(tiny_folder):
    with Served(tiny_folder, echo_step_s=0.01, max_connection_age_s=1) as server:
        pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
        server.channel(options=pings)
        answer = server.stub.Generate(build_request([70], max_tokens=500))
        assert answer.usage.output_tokens == 500


def test_the_metrics_prefix_serves_dashboards_made_for_vllm(tiny_folder):
    name = 'a "b"\\c'
    with Served(
        tiny_folder, echo_step_s=0, metrics_prefix="vllm:", served_model_name=name
    ) as server:
        assert server.metric("vllm:num_requests_waiting", model_name=name) == 0
