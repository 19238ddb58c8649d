"""What a request costs before it is its turn."""

import asyncio
import gc
import random
import threading

import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headrace.server.refusal import Refusal
from headrace.server.requests import gate, lanes
from headrace.server.requests.lanes import Encoded
from headrace.server.rpc import outline, parsing
from headrace.server.rpc.parsing import check_request
from headrace.v1 import inference_pb2 as api


def field(number, payload):
    """The bytes of a length-prefixed field, whose number is below 16."""
    return bytes([number << 3 | 2]) + BytesValue(value=payload).SerializeToString()[1:]


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


MANY = 1_000_000
EXPLOSIVE = {
    "chat.messages": (api.GenerateRequest, field(3, b"\x0a\x00" * MANY)),
    "chat.messages.tool_calls": (api.GenerateRequest, field(3, field(1, b"\x22\x00" * 250) * 4000)),
    "chat.tools": (api.GenerateRequest, field(3, b"\x22\x00" * MANY)),
    "sampling.logit_bias": (api.GenerateRequest, field(4, b"\x4a\x00" * MANY)),
    "constraint.choices": (api.GenerateRequest, field(12, field(4, b"\x0a\x00" * MANY))),
    "chat": (api.TokenizeRequest, b"\x12\x00" * MANY),
    "stopping.stop": (api.GenerateRequest, field(5, b"\x1a\x00" * MANY)),
    "chat.template_variables": (api.TokenizeRequest, field(2, field(2, b"\x0a\x00" * MANY))),
    "field 15 of headrace.v1.GetLoadRequest": (api.GetLoadRequest, b"\x78\x01" * MANY),
}


@pytest.mark.parametrize("name", EXPLOSIVE)
def test_a_request_that_would_explode_is_refused_unparsed_and_mostly_unread(monkeypatch, name):
    forbid(monkeypatch, Encoded, "parse")
    reads, varint = [], outline._varint
    monkeypatch.setattr(outline, "_varint", lambda *args: reads.append(1) or varint(*args))
    with pytest.raises(Refusal, match=f"^{name} (has too many entries|is too large)"):
        check_request(Encoded(*EXPLOSIVE[name]))
    assert len(reads) < MANY / 50


def test_the_largest_valid_requests_pass_without_a_walk_in_python(monkeypatch):
    forbid(monkeypatch, parsing, "_unknown_fields")
    chat = api.Chat(messages=[{"role": "user", "content": "a" * 200}] * gate._MAX_MESSAGES)
    chat.template_variables["a"] = "a" * (gate._MAX_VARIABLES_BYTES - 32)
    stopping = api.Stopping(stop=["a"] * 1024, max_tokens=2**31 - 1)
    request = api.GenerateRequest(chat=chat, stopping=stopping, sampling={"top_p": 1}, priority=-1)
    check_request(Encoded(api.GenerateRequest, request.SerializeToString()))
    call = {"id": "c", "name": "f", "arguments": "{}"}
    turn = {"role": "a", "content": "a", "reasoning": "a", "name": "a", "tool_calls": [call]}
    request.chat.CopyFrom(api.Chat(messages=[turn] * 4096, tools=[{"name": "f"}] * 1024))
    request.constraint.choices.values.extend(map(str, range(30_000)))
    check_request(Encoded(api.GenerateRequest, request.SerializeToString()))
    # Ids may be sent one by one instead of packed.
    check_request(Encoded(api.GenerateRequest, field(2, b"\x08\x05" * 131_072)))
    check_request(Encoded(api.DetokenizeRequest, b"\x08\x05" * 131_072))
    check_request(Encoded(vllm.GenerateRequest, field(2, b"\x10\x05" * 131_072)))


def test_an_ordinary_request_is_checked_with_one_parse(monkeypatch):
    parsed, parse = [], Encoded.parse
    monkeypatch.setattr(Encoded, "parse", lambda self: parsed.append(self) or parse(self))
    request = api.GenerateRequest(token_ids={"ids": range(512)}, sampling={"temperature": 0})
    check_request(Encoded(api.GenerateRequest, request.SerializeToString()))
    assert len(parsed) == 1


def test_an_unknown_field_is_found_though_the_known_ones_grow_by_as_much():
    # Packing adds a byte to a lone id, and this request has two such lists.
    data = field(2, b"\x08\x05") + field(5, b"\x20\x05")
    assert api.GenerateRequest.FromString(data).ByteSize() == len(data) + 2
    check_request(Encoded(api.GenerateRequest, data))
    with pytest.raises(Refusal, match="does not know field 15"):
        check_request(Encoded(api.GenerateRequest, data + b"\x78\x01"))


def test_damaged_bytes_are_refused_or_parse():
    rng = random.Random(0)
    chat = api.Chat(messages=[{"role": "user", "content": "a"}] * 3)
    head = api.GenerateRequest(chat=chat, sampling={"top_p": 1, "seed": 9}).SerializeToString()
    refused = 0
    for _ in range(500):
        data = bytearray(head)
        at = rng.randrange(len(head))
        data[at : at + 1] = rng.randbytes(1) * rng.choice([1, 12])
        try:
            check_request(Encoded(api.GenerateRequest, bytes(data) + field(9, b"a" * 70_000)))
        except Refusal:
            refused += 1
    assert 250 < refused < 500


def test_a_lane_holds_requests_unparsed_and_only_so_many_bytes(monkeypatch, caplog):
    large = Encoded(api.TokenizeRequest, field(1, b"a" * (1 << 20)))
    parsed, parse, proceed = [], Encoded.parse, threading.Event()
    monkeypatch.setattr(Encoded, "parse", lambda self: parsed.append(self) or parse(self))

    def refuse(request):
        proceed.wait()
        raise Refusal(None, "too long")

    async def fill():
        three = lanes.Lanes(max_jobs=1000, timeout_s=600)
        room = lanes.MAX_LANE_BYTES >> 20
        waiting = [asyncio.create_task(three.run(refuse, large)) for _ in range(room)]
        try:
            while not parsed:
                await asyncio.sleep(0.01)
            with pytest.raises(Refusal, match="waiting for the tokenizer"):
                await three.run(refuse, large)
            assert len(parsed) == 1
            assert await three.run(type, Encoded(api.TokenizeRequest, b"")) is api.TokenizeRequest
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)
        finally:
            proceed.set()
        assert await three.run(type, large) is api.TokenizeRequest

    asyncio.run(fill())
    gc.collect()
    assert not caplog.records  # the refusal that nobody waited for is no error
