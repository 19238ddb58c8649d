"""The messages between the server and the scheduler, and their framing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import (
    Abort,
    Ending,
    Events,
    Load,
    Report,
    SchedulerMessage,
    ServerMessage,
    StepStats,
    Submit,
)
from headrace.wire.plan import CacheSpec, Capacity, Fatal, Logprobs, Sampling, Scored

REQUESTS = [
    Submit(1, bytes(range(200)), 5, Sampling(0.7, seed=2**64 - 1, stop_ids=(2,)), -1, "sél"),
    Abort(1),
    Submit(2, b"\0\0\0\0", 1, Sampling(logprobs=0)),
]
STREAM = b"".join(map(frame, REQUESTS))


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.integers(0, len(STREAM))).map(sorted))
def test_messages_come_back_however_the_bytes_are_cut(cuts: list[int]) -> None:
    reader: FrameReader[ServerMessage] = FrameReader(ServerMessage)
    pieces = [STREAM[a:b] for a, b in zip([0, *cuts], [*cuts, len(STREAM)], strict=True)]
    assert [message for piece in pieces for message in reader.feed(piece)] == REQUESTS


def test_a_message_is_delivered_with_its_last_byte() -> None:
    reader: FrameReader[ServerMessage] = FrameReader(ServerMessage)
    data = frame(Abort(3))
    assert [reader.feed(bytes([byte])) for byte in data] == [[]] * (len(data) - 1) + [[Abort(3)]]


def test_each_message_of_the_scheduler_keeps_its_type_and_values() -> None:
    logprobs = Logprobs(float("-inf"), [4], [-0.1])
    events = Events(
        {1: 16}, {1: [Scored(-2.5, 4, -0.5)]}, [1], [2], [3, 4], {1: logprobs}, {1: Ending.STOP}
    )
    messages = [
        Capacity(100, 64, 4, 16, 8, (CacheSpec(None, 10),), "LlamaForCausalLM", "float32"),
        Report(events, Load(1, 2, 3, 4, 5, 6), StepStats(1, 2, 0.5, 0.25, 1 << 40)),
        Report(Events(), Load()),
        Fatal("why"),
    ]
    assert FrameReader(SchedulerMessage).feed(b"".join(map(frame, messages))) == messages


@pytest.mark.parametrize(("context", "longest"), [(64, 64), (81, 81), (1000, 81)])
def test_a_sequence_is_limited_by_the_context_or_by_the_pool(context: int, longest: int) -> None:
    assert Capacity(100, context, 4, 16, 8, (CacheSpec(None, 10),)).max_sequence_len == longest
