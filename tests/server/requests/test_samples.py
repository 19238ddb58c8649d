"""The samples of a call are admitted, counted and ended together."""

import asyncio

import pytest

from headrace.server.refusal import Status
from headrace.server.text.tokenizer import Tokenizer
from headrace.wire.messages import Abort, Ending
from headrace.wire.plan import Failure
from tests.server.requests.harness import PlainCaller, opened
from tests.server.text.parsers.models import save

PROMPT = {"token_ids": {"ids": [64, 65, 66]}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    tokenizer = Tokenizer(save(tmp_path_factory.mktemp("bytes"), "qwen", None))

    async def serve(scenario, options):
        async with opened(tokenizer, **options) as server:
            await scenario(server)

    return lambda scenario, **options: asyncio.run(serve(scenario, options))


async def received(server, count):
    return [await server.receive() for _ in range(count)]


def test_seeds_are_derived_and_the_first_sample_keeps_the_requests(run):
    async def scenario(server):
        for seed in (0, 1, 0):
            server.ask(PlainCaller(), **PROMPT, n=4, sampling={"seed": seed}, prompt_logprobs=True)
        submits = await received(server, 12)
        seeds = [each.sampling.seed for each in submits]
        assert seeds[::4] == [0, 1, 0] and seeds[:4] == seeds[8:] and len({*seeds}) == 8
        assert [each.group for each in submits] == [s.id for s in submits[::4] for _ in range(4)]
        assert [each.sampling.prompt_logprobs for each in submits[:4]] == [True] + [False] * 3

    run(scenario)


def test_each_prompt_counts_once(run):
    async def scenario(server):
        caller = PlainCaller()
        asked = server.ask(caller, {"token_ids": {"ids": [70]}, "n": 2}, **PROMPT, n=2)
        for index, submit in reversed([*enumerate(await received(server, 4))]):
            server.say(submit.id, [64 + index] * (index + 1), Ending.LENGTH, cached=1)
        samples = [first := await asked, *first.other_samples]
        assert [(s.index, s.text) for s in samples] == [*enumerate(["a", "bb", "ccc", "dddd"])]
        counts = [(s.usage.prompt_tokens, s.usage.cached_tokens) for s in samples]
        assert counts == [(3, 1), (0, 0), (1, 1), (0, 0)]
        logged = {"prompt_tokens": 4, "cached_tokens": 2, "output_tokens": 10, "samples": 4}
        assert logged.items() <= caller.fields.items()
        assert server.metric("prompt_tokens_total") == 4
        assert server.metric("generation_tokens_total") == 10
        assert server.metric("time_to_first_token_seconds_count") == 2
        assert server.metric("request_success_total", finished_reason="length") == 1

    run(scenario)


def test_a_stream_ends_with_its_last_sample_and_a_backlog_starves_nobody(run):
    async def scenario(server):
        asked = server.ask(PlainCaller(), **PROMPT, n=2, stream=True)
        first, second = await received(server, 2)
        server.say(first.id, [64] * 1500, Ending.LENGTH)
        server.say(second.id, [65])
        await asyncio.sleep(0.01)
        assert not asked.done()
        server.say(second.id, [65, 65], Ending.LENGTH)
        seen = [(r.index, len(r.text), bool(r.finish_reason)) for r in await asked]
        assert seen == [(0, 1024, False), (1, 1, False), (0, 476, True), (1, 2, True)]

    run(scenario)


def test_samples_are_admitted_all_or_none(run):
    async def scenario(server):
        server.ask(PlainCaller(), **PROMPT, n=3)
        await received(server, 3)
        for others, n, status in [
            ([], 3, Status.RESOURCE_EXHAUSTED),
            ([PROMPT, PROMPT], 1, Status.RESOURCE_EXHAUSTED),
            ([{"text": ""}], 1, Status.INVALID_ARGUMENT),
            *(([], n, Status.INVALID_ARGUMENT) for n in (0, 6, 129)),
        ]:
            assert (await server.ask(PlainCaller(), *others, **PROMPT, n=n)).status is status
            assert len(server.live) == 3
        server.ask(PlainCaller(), **PROMPT, n=2)
        assert [each.id for each in await received(server, 2)] == [4, 5]

    run(scenario, max_waiting=4)


@pytest.mark.parametrize("failure", [*Failure, None])
def test_one_failure_or_a_cancellation_ends_all(run, failure):
    async def scenario(server):
        asked = server.ask(PlainCaller(), **PROMPT, n=3, stream=True)
        done, failing, other = (each.id for each in await received(server, 3))
        server.say(done, [64], Ending.LENGTH)
        if failure:
            server.report(failed={failing: failure})
            internal = failure is Failure.NOT_FINITE
            assert (await asked).status is Status["INTERNAL" if internal else "INVALID_ARGUMENT"]
        else:
            asked.cancel()
        assert await received(server, 2) == [Abort(failing), Abort(other)] and not server.live

    run(scenario)


def test_siblings_may_wait_once_a_sample_has_run(run):
    async def scenario(server):
        started, queued = (server.ask(PlainCaller(), **PROMPT, n=2) for _ in range(2))
        await asyncio.sleep(0)
        server.say(1, [64], Ending.LENGTH)
        assert (await queued).status is Status.RESOURCE_EXHAUSTED
        server.say(2, [65], Ending.LENGTH)
        assert (await started).other_samples[0].text == "b"

    run(scenario, queue_timeout_s=0.05)
