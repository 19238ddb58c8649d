"""Every ending frees everything, and everything is bounded."""

import time

import grpc
import pytest

from headrace.client import Client, build_request
from headrace.v1 import inference_pb2 as api
from tests.e2e.serving import Served, eventually, failure

ENDLESS = build_request([70], ignore_eos=True)
SHORT = build_request([71], max_tokens=3)


@pytest.fixture(scope="module")
def started(tiny_folder):
    flags = {"max_running": 1, "max_waiting": 1, "max_batch_tokens": 16, "queue_timeout_s": 2}
    with Served(tiny_folder, echo_step_s=0.005, **flags) as server:
        yield server


@pytest.fixture
def narrow(started):
    """One request runs and one may wait. Afterwards nothing may be held."""
    yield started
    started.wait_until_idle()
    assert started.stub.Generate(SHORT).token_ids == [71] * 3


@pytest.fixture
def occupant(narrow):
    call = narrow.stub.GenerateStream(ENDLESS)
    next(call)
    yield call
    call.cancel()


def queued(server, request):
    call = server.stub.GenerateStream(request)
    eventually(lambda: server.metric("num_requests_waiting"))
    return call


def test_cancelled_in_the_queue_and_in_decode(narrow, occupant):
    queued(narrow, ENDLESS).cancel()
    eventually(lambda: not narrow.metric("num_requests_waiting"))
    assert narrow.metric("num_requests_running") == 1


def test_cancelled_in_prefill(narrow):
    computed = narrow.metric("step_tokens_sum")
    call = narrow.stub.GenerateStream(build_request([70] * 500_000))
    eventually(lambda: narrow.metric("kv_cache_usage_perc"))
    call.cancel()
    narrow.wait_until_idle()
    assert narrow.metric("step_tokens_sum") - computed < 500_000


def test_a_deadline_ends_a_running_request(narrow):
    assert failure(narrow.stub.GenerateStream(ENDLESS, timeout=0.3))[0] == "DEADLINE_EXCEEDED"


def test_a_request_whose_deadline_passed_in_the_queue_is_never_computed(narrow, occupant):
    before = narrow.metric("prefix_cache_queries_total")
    assert failure(narrow.stub.GenerateStream(SHORT, timeout=0.3))[0] == "DEADLINE_EXCEEDED"
    eventually(lambda: not narrow.metric("num_requests_waiting"))
    occupant.cancel()
    narrow.wait_until_idle()
    assert narrow.metric("prefix_cache_queries_total") == before


def test_a_full_queue_and_a_long_wait_are_refused_with_pushback(narrow, occupant):
    waiting = queued(narrow, SHORT)
    for call, cause in [(narrow.stub.GenerateStream(SHORT), "full"), (waiting, "waited 2 s")]:
        status, message = failure(call)
        assert status == "RESOURCE_EXHAUSTED" and cause in message
        assert int(dict(call.trailing_metadata())["grpc-retry-pushback-ms"]) > 0


def test_the_client_retries_until_there_is_room(narrow, occupant):
    waiting, refused = queued(narrow, SHORT), narrow.metric("request_failure_total")
    with Client(narrow.target) as client:
        call = client._stub.Generate.future(SHORT)
        eventually(lambda: narrow.metric("request_failure_total") > refused)
        occupant.cancel()
        assert call.result().token_ids == [71] * 3
    assert list(waiting)[-1].finish_reason


@pytest.mark.parametrize("window_bytes", [16, 65536], ids=["first-write", "later-write"])
def test_a_reader_that_stops_is_dropped_and_delays_nobody(tiny_folder, window_bytes):
    with Served(tiny_folder, echo_step_s=0, write_timeout_s=2) as server:
        window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window_bytes)]
        server.channel(options=window)
        server.stub.GetLoad(api.GetLoadRequest())  # by now the server knows the window
        request = build_request([70], ignore_eos=True, logprobs=20)
        stalled = server.stub.GenerateStream(request, timeout=30)
        eventually(lambda: server.metric("num_requests_running"))
        while not server.logs("call", status="RESOURCE_EXHAUSTED"):
            assert server.stub.Generate(SHORT).token_ids == [71] * 3
        server.wait_until_idle()
        assert failure(stalled) == ("RESOURCE_EXHAUSTED", "the caller has read nothing for 2 s")
        assert not server.logs(level="error")


def test_small_prompts_overtake_a_huge_one_that_is_being_tokenized(echo):
    huge = echo.stub.Tokenize.future(api.TokenizeRequest(text="a mill, " * 500_000))
    overtakers = 0
    while not huge.done():
        echo.stub.Generate(build_request("a mill", max_tokens=1))
        overtakers += 1
    assert huge.code() is grpc.StatusCode.OK and overtakers > 20


def test_queued_large_prompts_get_no_small_one_refused(tiny_folder):
    with Served(tiny_folder, echo_step_s=0, max_running=1, max_waiting=7) as server:
        large = api.TokenizeRequest(text="a mill, " * 125_000)
        calls = [server.stub.Tokenize.future(large) for _ in range(24)]
        server.wait_for_log("call", status="RESOURCE_EXHAUSTED")
        assert server.stub.Generate(build_request("a mill", max_tokens=1)).finish_reason
        assert not all(call.done() for call in calls)


def test_the_largest_batch_with_the_most_logprobs(tiny_folder):
    with Served(tiny_folder, max_running=256, max_logprobs=256, kv_blocks=1024) as server:
        request = build_request([70], max_tokens=40, ignore_eos=True, logprobs=256)
        calls = [server.stub.Generate.future(request) for _ in range(256)]
        assert {len(call.result().logprobs[-1].top_logprobs) for call in calls} == {256}


def test_an_idle_engine_is_not_even_woken(tiny):
    tiny.wait_until_idle()
    time.sleep(0.5)
    children = [tiny.child("scheduler"), tiny.child("worker")]
    before = [child.num_ctx_switches() for child in children]
    time.sleep(1)
    assert [child.num_ctx_switches() for child in children] == before
