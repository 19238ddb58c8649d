"""Constraints, samples and biases over gRPC, on real weights."""

import json
import re

import pytest

from headrace.client import build_request
from headrace.v1 import inference_pb2 as api
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served, failure
from tests.e2e.test_unknown_fields import FIELD_100, refusal
from tests.grammars import violation

ASK = [{"role": "user", "content": "Describe a journey to a capital city, as JSON."}]
JOURNEY = {
    "type": "object",
    "properties": {
        "destination_city": {"type": "string", "maxLength": 12},
        "day": {"type": "string", "format": "date"},
        "means_of_transport": {"enum": ["train", "ship", "<|im_end|>"]},
    },
    "required": ["destination_city", "day", "means_of_transport"],
}


@pytest.fixture(scope="module")
def cramped():
    """It drafts, has room for about two answers, and has no prefix cache."""
    flags = {"speculate": "ngram", "kv_blocks": 11, "max_running": 4, "prefix_cache": False}
    with Served(real_checkpoint(), max_batch_tokens=64, **flags) as server:
        yield server


def test_samples_are_valid_and_repeat_through_preemption_and_drafts(cramped):
    options = {"json_schema": JOURNEY, "seed": 3, "temperature": 1.0}
    alone = cramped.stub.Generate(build_request(ASK, **options))
    assert cramped.metric("spec_decode_num_accepted_tokens_total") > 0
    texts, lasts = [""] * 4, {}
    for response in cramped.stub.GenerateStream(build_request(ASK, n=4, **options)):
        assert response.index not in lasts
        texts[response.index] += response.text
        if response.finish_reason:
            lasts[response.index] = response
    assert cramped.metric("num_preemptions_total") > 0
    assert [each.finish_reason for each in lasts.values()] == [api.FINISH_REASON_STOP] * 4
    assert [violation(JOURNEY, text) for text in texts] == [None] * 4
    assert texts[0] == alone.text and len({*texts}) > 1
    assert sum(each.usage.prompt_tokens for each in lasts.values()) == alone.usage.prompt_tokens
    cramped.wait_until_idle()


def test_a_prompt_is_computed_once_without_the_prefix_cache(cramped):
    request = build_request([*range(100, 133)], n=4, max_tokens=1)
    cramped.stub.Generate(request)  # whose blocks the next call must not find
    before = cramped.metric("step_tokens_sum")
    assert len(cramped.stub.Generate(request).other_samples) == 3
    assert cramped.metric("step_tokens_sum") - before == 33 + 3


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r" \d{2}-[a-c]é"}, r" \d\d-[a-c]é"),
        ({"choices": ["Paris", "</s> 🙂"]}, "Paris|</s> 🙂"),
        ({"grammar": 'start: "(" ("a" | "b"){1,2} ")"'}, r"\([ab]{1,2}\)"),
    ],
)
def test_the_other_forms(cramped, form, pattern):
    response = cramped.stub.Generate(build_request("It is", seed=0, **form))
    assert response.finish_reason == api.FINISH_REASON_STOP and re.fullmatch(pattern, response.text)


def test_a_constraint_with_the_options_that_move_its_end(cramped):
    def ask(**options):
        return cramped.stub.Generate(build_request("It is", temperature=0, **options))

    padded = ask(choices=["yes"], ignore_eos=True, max_tokens=3)
    assert (padded.text, padded.finish_reason) == ("yes", api.FINISH_REASON_LENGTH)
    eager = {"logit_bias": {padded.token_ids[-1]: 100}}
    assert len(ask(regex=r"\d+", **eager).text) == 1
    assert len(ask(regex=r"\d+", min_tokens=3, **eager).text) == 3
    status, cause = failure(lambda: ask(choices=["yes"], min_tokens=5))
    assert status == "INVALID_ARGUMENT" and "min_tokens" in cause
    cramped.wait_until_idle()


def test_refusals_name_their_cause(echo):
    schema = {"properties": {"tags": {"uniqueItems": True}}}
    for options, cause in [
        ({"json_schema": schema}, "'#/properties/tags/uniqueItems'"),
        ({"json_schema": json.dumps({"pattern": "(?=a)"})}, "#/pattern: "),
        ({"regex": "a", "stop": "b"}, "stopping.stop"),
        ({"n": 0}, "n must be from 1 to 128"),
        ({"tools": [{"type": "function", "function": {"name": "look"}}]}, "chat.tools"),
    ]:
        status, details = failure(echo.stub.GenerateStream(build_request(ASK, **options)))
        assert status == "INVALID_ARGUMENT" and cause in details


def test_unknown_fields_of_a_constraint_are_refused(echo):
    request = build_request("a", choices=["a"])
    for part in (request.constraint.choices, request.constraint):
        part.MergeFromString(FIELD_100)
        assert failure(echo.stub.GenerateStream(request)) == refusal(part.DESCRIPTOR.full_name)
