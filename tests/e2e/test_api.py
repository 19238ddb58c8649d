"""The service as callers see it, on real weights."""

import base64
import json
import re
import socket
import struct
import subprocess

import pytest
import torch
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health_pb2, health_pb2_grpc
from transformers import AutoTokenizer

from headrace.client import Client, build_request
from headrace.v1 import inference_pb2 as api
from headrace.v1.load_report_pb2 import LoadReport
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import failure, require_tool
from tests.worker.engine import reference_model

CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(real):
    with Client(real.target) as client:
        yield client


@pytest.fixture(scope="module")
def reference():
    folder = real_checkpoint()
    return reference_model(folder), AutoTokenizer.from_pretrained(folder)


def test_a_chat_gets_transformers_answer_streamed_or_whole(client, reference):
    model, tokenizer = reference
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0].tolist()
    size = prompt["input_ids"].shape[1]
    responses = list(client.stream(CHAT, temperature=0, max_tokens=40))
    whole = client.generate(CHAT, temperature=0, max_tokens=40)

    assert [id for each in responses for id in each.token_ids] == whole.token_ids == ids[size:]
    assert "".join(each.text for each in responses) == whole.text
    assert "Paris" in whole.text and "<|im_end|>" not in whole.text
    assert not any(each.finish_reason for each in responses[:-1])
    assert (whole.finish_reason, whole.stop_token_id) == (api.FINISH_REASON_STOP, 2)
    assert whole.usage == api.Usage(
        prompt_tokens=size, cached_tokens=32, output_tokens=len(ids) - size
    )
    assert 0 < whole.timings.queue_s <= whole.timings.first_token_s <= whole.timings.total_s
    assert client.tokenize(CHAT) == ids[:size]
    assert client.detokenize(ids[size:]) == whole.text
    assert client.generate(CHAT, max_tokens=1, cache_salt="other").usage.cached_tokens == 0


def test_logprobs_are_the_models_own(client, reference):
    prompt = client.tokenize("The mill stood by the river")
    answer = client.generate(prompt, max_tokens=3, logprobs=4, prompt_logprobs=True, temperature=2)
    ids = torch.tensor([*prompt, *answer.token_ids])
    expected = reference[0](ids[None]).logits[0, :-1].log_softmax(-1)
    chosen = [*answer.prompt_logprobs, *(each.logprob for each in answer.logprobs)]
    assert chosen == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-3)
    assert answer.logprobs[-1].top_token_ids == expected[-1].topk(4).indices.tolist()


def test_zero_is_a_value(client):
    def tokens(**sampling):
        return tuple(client.generate("Once", max_tokens=6, ignore_eos=True, **sampling).token_ids)

    assert tokens(temperature=0) == tokens(temperature=0, seed=5) == tokens(top_k=1)
    assert tokens(temperature=3, seed=0) == tokens(temperature=3, seed=0)
    assert tokens(temperature=3) != tokens(temperature=3)


def test_two_live_requests_may_share_a_request_id(echo):
    first, second = (
        echo.stub.GenerateStream(build_request([id], max_tokens=300, request_id="same"))
        for id in (100, 200)
    )
    next(first)
    first.cancel()
    assert [id for each in second for id in each.token_ids] == [200] * 300


def test_the_model_is_described_and_another_is_not_found(real, client):
    info = client.model_info()
    assert (info.model, info.dtype, info.vocab_size) == ("smol", "float32", 49152)
    assert (info.max_model_len, info.max_sequence_len) == (8192, 1025)
    assert client.generate("a", max_tokens=1, model="smol").usage.output_tokens == 1
    assert failure(lambda: real.stub.Generate(build_request("a", model="x")))[0] == "NOT_FOUND"


def test_grpc_health(real):
    check = health_pb2_grpc.HealthStub(real.channel()).Check
    for service in ("", "headrace.v1.InferenceService"):
        status = check(health_pb2.HealthCheckRequest(service=service)).status
        assert status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("path", ["/health", "/healthz", "/readyz", "/metrics", "/other"])
def test_each_http_route_answers_get_and_head(echo, path):
    status = 404 if path == "/other" else 200
    assert echo.get(path)[0] == status
    host, _, port = echo.http_target.rpartition(":")
    # An HTTP library would hide a body that must not be there.
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"HEAD {path} HTTP/1.0\r\n\r\n".encode())
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status and not body
    assert re.search(rb"Content-Length: [1-9]", head)


def grpcurl(server, request):
    command = [
        require_tool("grpcurl"),
        "-v",
        "-plaintext",
        "-d",
        json.dumps(request),
        server.target,
    ]
    command.append("headrace.v1.InferenceService/GenerateStream")
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_grpcurl_streams_an_answer_by_reflection_alone(real):
    printed = grpcurl(real, {"chat": {"messages": CHAT}, "sampling": {"temperature": 0}})
    assert "Paris" in printed and "FINISH_REASON_STOP" in printed


def test_a_call_is_counted_and_logged_without_its_prompt(real):
    names = ("prompt_tokens_total", "generation_tokens_total", "request_success_total")
    before = [real.metric(name, model_name="smol") for name in names]
    label, parent = 'a"\n{b}\x1b', f"00-{'1' * 32}-{'2' * 16}-01"
    request = build_request("zanzibar", max_tokens=2, ignore_eos=True, request_id=label)
    answer = real.stub.Generate(request, metadata=[("x-request-id", "7"), ("traceparent", parent)])
    line = real.wait_for_log("call", request_id=label)
    assert (line["x_request_id"], line["traceparent"], line["status"]) == ("7", parent, "OK")
    gains = [real.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]
    assert gains == [answer.usage.prompt_tokens, 2, 1]
    assert "zanzibar" not in "".join(real.lines) + real.get("/metrics")[1]


def test_balancers_can_read_the_load(echo):
    busy = echo.stub.GenerateStream(build_request([100], max_tokens=100_000))
    next(busy)
    # grpcio's client keeps this trailer for its own balancer.
    printed = grpcurl(echo, {"text": "a", "stopping": {"max_tokens": 1}})
    load = echo.stub.GetLoad(api.GetLoadRequest())
    busy.cancel()
    trailer = base64.b64decode(re.search(r"endpoint-load-metrics-bin: (\S+)", printed)[1])
    report = {each.field_number: each.data for each in UnknownFieldSet(Empty.FromString(trailer))}
    (application_utilization,) = struct.unpack("d", struct.pack("Q", report[9]))
    assert application_utilization == 1 / load.max_running
    assert load.running == 1 and load.kv_cache_usage > 0
    # The numbers are those of xds.data.orca.v3.OrcaLoadReport.
    assert report.keys() == {2, 6, 8, 9}
    named = LoadReport.FromString(trailer).named_metrics
    assert {*named} == {"kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"}
