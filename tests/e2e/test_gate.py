"""Bad input gets a status that names its cause, and the next request works."""

import math

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.client import build_request
from headrace.v1 import inference_pb2 as api
from tests.e2e.serving import failure

FLOATS = [field.name for field in api.Sampling.DESCRIPTOR.fields if field.type == field.TYPE_FLOAT]
BAD = [
    *((name, "a", {name: bad}) for name in FLOATS for bad in (math.nan, math.inf, -3.0)),
    ("top_p", "a", {"top_p": 0}),
    ("repetition_penalty", "a", {"repetition_penalty": 0}),
    ("top_k", "a", {"top_k": -1}),
    ("max_tokens", "a", {"max_tokens": 0}),
    ("min_tokens", "a", {"max_tokens": 2, "min_tokens": 3}),
    ("logprobs", "a", {"logprobs": 21}),
    ("stop[0]", "a", {"stop": [""]}),
    ("stop[1]", "a", {"stop": ["a", "é" * 129]}),
    ("stop strings", "a", {"stop": ["a"] * 17}),
    ("stop_token_ids", "a", {"stop_token_ids": [320]}),
    ("cache_salt", "a", {"cache_salt": "s" * 257}),
    ("text", "", {}),
    ("token_ids", [320], {}),
    ("token_ids", [-1], {}),
    ("KV pool", [1] * 129, {}),
    ("role", [{"role": "user\n", "content": "a"}], {}),
    ("chat.messages", [], {}),
]


@pytest.mark.parametrize(("cause", "prompt", "options"), BAD, ids=lambda each: str(each)[:24])
def test_bad_input_is_refused_by_name(tiny, cause, prompt, options):
    status, message = failure(tiny.stub.GenerateStream(build_request(prompt, **options)))
    assert status == "INVALID_ARGUMENT" and cause in message
    assert tiny.stub.Generate(build_request("a", max_tokens=1)).usage.output_tokens == 1


def test_bytes_that_are_no_request_and_a_request_that_is_too_large(tiny):
    send = tiny.channel().unary_unary("/headrace.v1.InferenceService/Generate")
    assert failure(lambda: send(b"\xff\xff"))[0] == "INVALID_ARGUMENT"
    assert failure(lambda: send(b""))[1].startswith("a prompt is required")
    assert failure(lambda: send(bytes(5 << 20)))[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("field", ["text", "chat"])
def test_a_huge_prompt_is_refused_before_all_its_tokens_are_counted(tiny, field):
    text = "1 " * 2_000_000
    request = build_request(text if field == "text" else [{"role": "user", "content": text}])
    status, message = failure(tiny.stub.GenerateStream(request))
    assert status == "INVALID_ARGUMENT" and f"{field} has more than 128 tokens" in message


def test_what_is_admitted_finishes_even_if_together_it_outgrows_the_pool(tiny):
    requests = [build_request([n] * n, max_tokens=999, ignore_eos=True) for n in (3, 20, 40, 128)]
    for call in [tiny.stub.Generate.future(request) for request in requests]:
        answer = call.result()
        assert answer.finish_reason == api.FINISH_REASON_LENGTH
        assert answer.usage.prompt_tokens + answer.usage.output_tokens == 129
    tiny.wait_until_idle()


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


INT32 = st.integers(-(2**31), 2**31 - 1)
# Mostly values that pass, or few requests would get as far as the worker.
COUNTS = st.one_of(*[st.integers(1, 20)] * 4, INT32)
FRACTIONS = st.one_of(*[st.floats(0, 1, width=32)] * 4, st.floats(width=32))
IDS = st.lists(st.one_of(*[st.integers(0, 319)] * 30, INT32), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
TURNS = st.fixed_dictionaries({"role": st.just("user") | st.text(), "content": st.text()})
VARIABLES = st.dictionaries(st.sampled_from(["tools", "documents", "self"]) | st.text(), JSON)
PROMPTS = st.one_of(
    st.fixed_dictionaries({"text": st.text()}),
    st.fixed_dictionaries({"token_ids": some(ids=IDS)}),
    st.fixed_dictionaries({"chat": some(messages=st.lists(TURNS), template_variables=VARIABLES)}),
)
OPTIONS = some(
    sampling=some(top_k=COUNTS, seed=st.integers(0, 2**64 - 1), **dict.fromkeys(FLOATS, FRACTIONS)),
    stopping=some(
        max_tokens=COUNTS,
        min_tokens=COUNTS,
        stop=st.lists(st.text(min_size=1), max_size=3),
        stop_token_ids=IDS,
        ignore_eos=st.booleans(),
    ),
    logprobs=COUNTS,
    prompt_logprobs=st.booleans(),
    priority=INT32,
    cache_salt=st.text(),
    request_id=st.text(),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(PROMPTS, OPTIONS)
def test_any_request_gets_an_answer_or_a_documented_status(tiny, prompt, options):
    try:
        answer = tiny.stub.Generate(api.GenerateRequest(**prompt, **options))
    except grpc.RpcError as error:
        assert error.code().name == "INVALID_ARGUMENT", error.details()
    else:
        assert answer.finish_reason and all(0 <= id < 320 for id in answer.token_ids)
        assert not any(math.isnan(each.logprob) for each in answer.logprobs)
