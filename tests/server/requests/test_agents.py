"""Constraints, biases, tools and reasoning, from the gate to the response."""

import asyncio
import json
import random

import pytest
from tokenizers import decoders

from headrace.server.refusal import Refusal, Status
from headrace.server.requests.constraints import Constraints, RecentGrammars
from headrace.server.requests.lanes import Lanes
from headrace.server.requests.sampling_options import GenerationConfig
from headrace.server.text.parsers.parser import Parser
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.grammar import build_tokenizer, new_matcher
from headrace.wire.messages import Ending
from tests.checkpoints import piece_backend, save_tokenizer
from tests.server.requests.harness import PlainCaller, opened
from tests.server.text.parsers.models import chat, model, tool

TOOLS = [tool("look", {"type": "object", "properties": {"at": {"type": "string"}}})]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "STOP é"}}\n</tool_call>'
THOUGHT = "<think>\nHm STOP\n</think>\n\n"
END = "<|im_end|>"


class Bench:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.constraints = Constraints(tokenizer, GenerationConfig())

    def answer(self, said=(), cuts=None, **fields):
        """The outcome if the model says these ids. `cuts` groups them at random, in a stream."""

        async def run():
            async with opened(self.tokenizer, self.constraints) as server:
                asked = server.ask(PlainCaller(), stream=bool(cuts), **fields)
                submit = asyncio.create_task(server.receive())
                await asyncio.wait([asked, submit], return_when=asyncio.FIRST_COMPLETED)
                rest, self.sampling = [*said], submit.done() and submit.result().sampling
                while rest and not asked.done():
                    count = cuts.randint(1, 9) if cuts else len(rest)
                    ids, rest = rest[:count], rest[count:]
                    stops = ids[-1] in self.sampling.stop_ids
                    server.say(1, ids, None if rest else Ending.STOP if stops else Ending.LENGTH)
                    await asyncio.sleep(0)
                return await asked

        return asyncio.run(run())


@pytest.fixture(scope="module")
def qwen():
    bench = Bench(model("qwen3").tokenizer)
    bench.ids = model("qwen3").ids
    yield bench
    bench.constraints.close()


def summary(responses):
    calls, last = {}, responses[-1]
    for part in (part for response in responses for part in response.tool_calls):
        calls[part.index] = calls.get(part.index, "") + part.name + part.arguments
    counted = [*calls.values()] if last.finish_reason == api.FINISH_REASON_TOOL_CALLS else []
    reason = api.FinishReason.Name(last.finish_reason).removeprefix("FINISH_REASON_")
    joined = ("".join(getattr(r, part) for r in responses) for part in ("reasoning", "text"))
    return *joined, counted, reason, last.stop_string


LOOK = 'look{"at": "STOP é"}'


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (f"{THOUGHT}Yes.{END}", ("Hm STOP", "Yes.", [], "STOP", "")),
        (f"{THOUGHT}{CALL}\n{CALL}{END}", ("Hm STOP", "", [LOOK] * 2, "TOOL_CALLS", "")),
        (f"A ST{CALL}OP{END}", ("", "A STOP", [LOOK], "TOOL_CALLS", "")),
        (f"One STOP two{CALL}{END}", ("", "One ", [], "STOP", "STOP")),
        (f"{CALL}Then STOP on{END}", ("", "Then ", [LOOK], "TOOL_CALLS", "STOP")),
        ("a<|im_start|>b", ("", "a", [], "STOP", "<|im_start|>")),
        ("Half ST", ("", "Half ST", [], "LENGTH", "")),
        (CALL[:50], ("", CALL[:50], [], "LENGTH", "")),
    ],
)
def test_a_stream_joins_to_the_unary_answer(qwen, said, expected):
    fields = {"chat": chat(tools=TOOLS), "stopping": {"stop": ["STOP", "<|im_start|>"]}}
    whole = qwen.answer(qwen.ids(said), **fields)
    assert summary([whole]) == expected and len(whole.tool_calls) == len(expected[2])
    assert bool(whole.usage.reasoning_tokens) == bool(whole.reasoning)
    for seed in range(3):
        stream = qwen.answer(qwen.ids(said), random.Random(seed), **fields)
        assert summary(stream) == expected and stream[-1].usage == whole.usage


def test_a_chat_with_released_fields_is_not_split(qwen):
    whole = qwen.answer(qwen.ids(THOUGHT + CALL + END), chat=chat())
    assert summary([whole]) == ("", THOUGHT + CALL, [], "STOP", "")


def test_a_constraint_begins_after_a_reasoning_of_limited_length(qwen):
    said = qwen.ids(f'{THOUGHT}"<think"{END}')
    constraint = {"json_schema": '{"type": "string"}'}
    fields = {"chat": chat(), "constraint": constraint}
    whole = qwen.answer(said, **fields, stopping={"max_reasoning_tokens": 20})
    assert (whole.reasoning, whole.text) == ("Hm STOP", '"<think"')
    matcher = new_matcher(build_tokenizer(qwen.constraints.vocabulary), qwen.sampling.grammar)
    assert matcher.deep_copy().consume_tokens(said)
    for bad in ("<think>" + "x" * 30, THOUGHT + "1", THOUGHT + '"<think>'):
        assert not matcher.deep_copy().consume_tokens(qwen.ids(bad))


def test_a_bug_in_a_parser_fails_only_its_own_request(qwen, monkeypatch):
    monkeypatch.setattr(Parser, "push", lambda *_: 1 / 0)

    async def run():
        async with opened(qwen.tokenizer) as server:
            asked = []
            for prompt in ({"chat": chat(tools=TOOLS)}, {"text": "a"}):
                asked.append(server.ask(PlainCaller(), **prompt))
                await server.receive()
            ended = dict.fromkeys([1, 2], Ending.LENGTH)
            tokens = qwen.ids("abc")
            server.report(
                started={1: 0, 2: 0}, ids=[1, 2], counts=[2, 1], tokens=tokens, ended=ended
            )
            return await asyncio.wait_for(asyncio.gather(*asked), 30)

    failed, other = asyncio.run(run())
    assert (failed.status, other.text) == (Status.INTERNAL, "c")


def test_biases_reach_the_engine(qwen):
    qwen.answer([64], text="a", sampling={"logit_bias": {319: -100, 0: 2.5}})
    assert qwen.sampling.logit_bias == ((0, 2.5), (319, -100))


YES = {"text": "a", "constraint": {"regex": "yes"}}
STRICT = tool("t", {"properties": {"a": {"pattern": "(?=a)"}}, "type": "object"}, strict=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (YES | {"stopping": {"stop": ["e"]}}, "stopping.stop could cut"),
        (YES | {"stopping": {"stop_token_ids": [64]}}, "stop_token_ids could cut"),
        ({"text": "a", "n": 128, "constraint": {"regex": "a" * 200_000}}, "n times the size"),
        (YES | {"constraint": {}}, "constraint is empty"),
        ({"chat": chat(), "constraint": {"grammar": ""}}, "constraint.grammar is empty"),
        ({"token_ids": {"ids": [1]}, "constraint": {"grammar": "start: x"}}, "constraint.grammar"),
        (
            {"chat": chat(tools=TOOLS, tool_choice="look"), "stopping": {"stop_token_ids": [64]}},
            "short of the call",
        ),
        ({"chat": chat(tools=[*TOOLS, STRICT])}, 'chat.tools[1].parameters: "pattern"'),
        ({"text": "a", "stopping": {"max_reasoning_tokens": 0}}, "needs a chat"),
        ({"text": "a", "sampling": {"logit_bias": {320: 1}}}, "each id in sampling.logit_bias"),
        ({"text": "a", "sampling": {"logit_bias": {-1: 1}}}, "each id in sampling.logit_bias"),
        ({"text": "a", "sampling": {"logit_bias": {3: float("nan")}}}, "logit_bias[3]"),
        ({"text": "a", "sampling": {"logit_bias": {3: 100.5}}}, "logit_bias[3]"),
        ({"text": "a", "sampling": {"logit_bias": dict.fromkeys(range(1025), 1)}}, "0 to 1024"),
    ],
)
def test_refusals_name_their_field(qwen, fields, cause):
    refusal = qwen.answer(**fields)
    assert refusal.status is Status.INVALID_ARGUMENT and cause in refusal.details
    assert not qwen.sampling


def test_a_repeated_constraint_needs_no_thread_and_no_rewriting(qwen, monkeypatch):
    fields = {"token_ids": {"ids": [1]}, "constraint": {"json_schema": '{"type": "null"}'}}

    async def run():
        async with opened(qwen.tokenizer, qwen.constraints) as server:
            server.ask(PlainCaller(), **fields)
            first = await server.receive()
            monkeypatch.setattr(Lanes, "run", None)
            monkeypatch.setattr("headrace.server.requests.constraints.constraint_grammar", None)
            server.ask(PlainCaller(), **fields)
            return first, await asyncio.wait_for(server.receive(), 60)

    first, second = asyncio.run(run())
    assert '"null' in first.sampling.grammar == second.sampling.grammar


def test_only_recent_small_constraints_are_remembered():
    grammars = RecentGrammars()
    used, old, large = (api.Constraint(regex=each) for each in ("a", "b", "c" * 20_000))
    grammars.of(old)
    for number in range(300):
        grammars.of(used)
        assert grammars.of(api.Constraint(regex=str(number))) == f"start: /{number}/"
    grammars.of(large)
    assert used in grammars and old not in grammars and large not in grammars
    assert api.Constraint(grammar="a") not in grammars


def pieces(folder, decoder=None):
    backend = piece_backend()
    backend.decoder = decoder or backend.decoder
    template = "{{ messages[0].content }}"
    folder = save_tokenizer(folder, backend, eos_token="</s>", chat_template=template)
    return Bench(Tokenizer(folder))


def test_a_constrained_text_is_the_bytes_that_the_grammar_matched(tmp_path):
    """SentencePiece would drop the first space, and a prompt may end within a character."""
    bench, text = pieces(tmp_path), " ab 🙂"
    said = [*build_tokenizer(bench.constraints.vocabulary).tokenize_str(text), 2]
    prompts = [{"chat": chat()}, *({"token_ids": {"ids": ids}} for ids in ([1], [3 + 0xF0]))]
    for prompt in prompts:
        assert bench.answer(said, **prompt, constraint={"choices": {"values": [text]}}).text == text
    assert bench.answer(said, chat=chat()).text == text[1:]
    bench.constraints.close()


def test_a_continued_message_keeps_the_space_before_its_next_word(tmp_path):
    bench = pieces(tmp_path)
    asked = api.Chat(messages=[{"role": "assistant", "content": "a"}], continue_final_message=True)
    assert bench.answer(bench.tokenizer.encode("ab", False), chat=asked).text == " ab"
    bench.constraints.close()


def test_a_tokenizer_that_grammars_cannot_use_refuses_only_them(tmp_path, caplog):
    bench = pieces(tmp_path, decoders.WordPiece())
    assert bench.constraints.vocabulary is None and "grammars cannot be used" in caplog.text
    refusal = bench.answer(text="a", constraint={"json_schema": json.dumps({})})
    assert isinstance(refusal, Refusal) and refusal.status is Status.FAILED_PRECONDITION
    assert "constraint.json_schema" in refusal.reason and "decoder" in refusal.reason
    assert bench.answer([260], text="a").token_ids == [260]
