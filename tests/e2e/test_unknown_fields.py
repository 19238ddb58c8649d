"""A field that the server does not know is refused, wherever it is."""

import pytest
from google.protobuf.message_factory import GetMessageClass

from headrace.client import build_request
from headrace.server.rpc.calls import SERVICE
from headrace.v1 import inference_pb2 as api
from tests.e2e.serving import failure

FIELD_100 = b"\xa0\x06\x01"


def refusal(name):
    return "INVALID_ARGUMENT", f"this server does not know field 100 of {name}"


@pytest.mark.parametrize("method", [*SERVICE.methods], ids=lambda method: method.name)
def test_in_each_method(echo, method):
    request = GetMessageClass(method.input_type).FromString(FIELD_100)
    call = getattr(echo.stub, method.name)
    outcome = call(request) if method.server_streaming else lambda: call(request)
    assert failure(outcome) == refusal(method.input_type.full_name)


@pytest.mark.parametrize(
    "part",
    [
        lambda request: request.sampling,
        lambda request: request.stopping,
        lambda request: request.token_ids,
        lambda request: request.chat,
        lambda request: request.chat.messages[1],
        lambda request: request.chat.template_variables,
        lambda request: request.chat.template_variables.fields["a"].list_value.values[1],
    ],
)
@pytest.mark.parametrize("content", ["short", "long " * 20_000], ids=len)
def test_at_each_depth(echo, part, content):
    request = build_request([{"role": "user", "content": content}] * 2, max_tokens=1)
    request.chat.template_variables.update({"a": [1, 2]})
    assert echo.stub.Generate(request).finish_reason == api.FINISH_REASON_LENGTH
    part(request).MergeFromString(FIELD_100)
    assert failure(echo.stub.GenerateStream(request)) == refusal(part(request).DESCRIPTOR.full_name)
