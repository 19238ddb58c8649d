"""vLLM's gRPC service, called directly."""

import hashlib
import io
import threading
import zipfile

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headrace.client import build_request
from headrace.v1 import inference_pb2 as api
from tests.e2e.serving import Served, eventually, failure

PROMPT = [5, 6, 7, 8]
SERVICE_NAME = vllm.DESCRIPTOR.services_by_name["VllmEngine"].full_name


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Served(tiny_folder, vllm_api=True, kv_blocks=128) as served:
        yield served


@pytest.fixture
def stub(server):
    return VllmEngineStub(server.channel())


def request(ids=PROMPT, stream=True, **params):
    return vllm.GenerateRequest(
        request_id="same", tokenized={"input_ids": ids}, sampling_params=params, stream=stream
    )


@pytest.mark.parametrize("stream", [False, True])
def test_it_answers_as_our_own_service_does(server, stub, stream):
    options = {"max_tokens": 9, "top_k": 30, "presence_penalty": 0.5, "logprobs": 2}
    ours = server.stub.Generate(
        build_request(PROMPT, seed=2**64 - 3, prompt_logprobs=True, **options)
    )
    *chunks, last = stub.Generate(request(stream=stream, seed=-3, prompt_logprobs=0, **options))
    assert (last.complete.output_ids, last.complete.finish_reason) == (ours.token_ids, "length")
    assert bool(chunks) == stream
    parts = [each.chunk for each in chunks] or [last.complete]
    logprobs = [each for part in parts for each in part.output_logprobs.token_logprobs]
    assert logprobs == [each.logprob for each in ours.logprobs]
    first, *others = parts[0].input_logprobs.token_logprobs
    assert not first.HasField("value") and [each.value for each in others] == ours.prompt_logprobs

    (stopped,) = stub.Generate(
        request(stream=False, seed=-3, stop_token_ids=ours.token_ids[:1], **options)
    )
    assert stopped.complete.matched_token_id == ours.token_ids[0]


@pytest.mark.parametrize("stream", [False, True])
def test_samples_a_bias_and_a_constraint_are_as_in_our_own_service(server, stub, stream):
    options = {"n": 3, "seed": 1, "max_tokens": 12, "logit_bias": {70: 3}, "regex": "[a-z]{4,9}"}
    first = server.stub.Generate(build_request(PROMPT, **options))
    ours = [list(each.token_ids) for each in (first, *first.other_samples)]
    replies = list(stub.Generate(request(stream=stream, **options)))
    whole = [each.complete for each in replies if each.HasField("complete")]
    assert sorted((each.index, each.output_ids) for each in whole) == list(enumerate(ours))
    assert {(each.finish_reason, each.prompt_tokens) for each in whole} == {("stop", len(PROMPT))}
    streamed = [id for each in replies if each.chunk.index == 2 for id in each.chunk.token_ids]
    assert streamed == ours[2] * stream and ours[1] != ours[2]


def with_a_field_from_the_future():
    newer = request()
    newer.sampling_params.MergeFromString(b"\xa0\x06\x01")
    return newer


@pytest.mark.parametrize(
    ("bad", "status", "cause"),
    [
        (request(structural_tag="{}"), "UNIMPLEMENTED", "structural_tag"),
        (request(grammar='root ::= "a"'), "INVALID_ARGUMENT", "grammar"),
        (request(n=2**31), "INVALID_ARGUMENT", "below 2**31"),
        (request(truncate_prompt_tokens=2), "UNIMPLEMENTED", "truncate_prompt_tokens"),
        (request(prompt_logprobs=3), "UNIMPLEMENTED", "prompt_logprobs"),
        (vllm.GenerateRequest(text="a", mm_inputs={}), "UNIMPLEMENTED", "mm_inputs"),
        (with_a_field_from_the_future(), "UNIMPLEMENTED", "field 100 of SamplingParams"),
        (request(ids=[320]), "INVALID_ARGUMENT", "from 0 to 319"),
        (request(ids=[2**31]), "INVALID_ARGUMENT", "below 2**31"),
        (request(top_k=2**31), "INVALID_ARGUMENT", "below 2**31"),
        (request(stop_token_ids=[2**31]), "INVALID_ARGUMENT", "below 2**31"),
        (request(stop=[""] * 100_000), "INVALID_ARGUMENT", "stop has too many entries"),
        (request(ids=[]), "INVALID_ARGUMENT", "empty"),
        (request(top_p=float("nan")), "INVALID_ARGUMENT", "top_p"),
        (request(max_tokens=0), "INVALID_ARGUMENT", "max_tokens"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_nothing_is_ignored(server, stub, bad, status, cause):
    before = server.metric("request_failure_total", status=status)
    code, details = failure(stub.Generate(bad))
    assert code == status and cause in details
    assert server.metric("request_failure_total", status=status) == before + 1


def test_abort_reaches_only_the_requests_of_its_own_connection(tiny_folder):
    with Served(tiny_folder, vllm_api=True, echo_step_s=0.001) as server:
        stubs = [VllmEngineStub(server.channel()) for _ in range(2)]
        aborted, other = (each.Generate(request(ignore_eos=True)) for each in stubs)
        next(aborted), next(other)
        stubs[0].Abort(vllm.AbortRequest(request_ids=["same", "unknown"]))
        assert failure(aborted) == ("CANCELLED", "the caller has aborted it")
        assert all(next(other).chunk.token_ids for _ in range(50))
        assert stubs[0].GetLoads(vllm.GetLoadsRequest()).loads[0].num_used_tokens > 0
        other.cancel()
        server.wait_until_idle()


def test_abort_reaches_a_request_that_waits_for_the_tokenizer(server, stub):
    text = "a mill, " * 50_000
    ahead = [server.stub.Tokenize.future(api.TokenizeRequest(text=text)) for _ in range(40)]
    eventually(lambda: any(each.done() for each in ahead))
    call = stub.Generate(vllm.GenerateRequest(request_id="r", text=text))
    stub.GetLoads(vllm.GetLoadsRequest())
    stub.Abort(vllm.AbortRequest(request_ids=["r"]))
    assert failure(call) == ("CANCELLED", "the caller has aborted it")
    for each in ahead:
        each.cancel()
    assert not server.logs(level="error")


def test_abort_reaches_a_request_that_it_overtook_but_no_later_one(server):
    channel, release = server.channel(), threading.Event()
    stub = VllmEngineStub(channel)
    stub.GetLoads(vllm.GetLoadsRequest())  # on an open connection, calls keep their order

    def slow_upload():
        release.wait()
        yield request(max_tokens=2000, ignore_eos=True).SerializeToString()

    call = channel.stream_stream(f"/{SERVICE_NAME}/Generate")(slow_upload())
    abort = stub.Abort.future(vllm.AbortRequest(request_ids=["same"]))
    stub.GetLoads(vllm.GetLoadsRequest())  # by now the Abort is being served
    release.set()
    assert failure(call) == ("CANCELLED", "the caller has aborted it")
    abort.result()
    assert list(stub.Generate(request(max_tokens=1)))[-1].complete.output_ids


def test_it_hands_out_the_tokenizer_and_no_weights(stub):
    chunks = list(stub.GetTokenizer(common.GetTokenizerRequest()))
    data = b"".join(each.data for each in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    names = zipfile.ZipFile(io.BytesIO(data)).namelist()
    assert {"tokenizer.json", "chat_template.jinja"} <= {*names}
    assert "model.safetensors" not in names


def test_it_is_off_unless_asked_for_and_unhealthy_while_draining(tiny, tiny_folder):
    check = vllm.HealthCheckRequest()
    assert failure(lambda: VllmEngineStub(tiny.channel()).HealthCheck(check))[0] == "UNIMPLEMENTED"
    with Served(tiny_folder, vllm_api=True, echo_step_s=0, drain_notice_s=60) as server:
        stub = VllmEngineStub(server.channel())
        assert stub.HealthCheck(check).healthy
        server.process.terminate()
        server.wait_for_log("draining; a second signal stops at once")
        assert not stub.HealthCheck(check).healthy
