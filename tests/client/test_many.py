import asyncio
import contextlib
import itertools
import threading

import pytest
from grpc import StatusCode

from headrace.client import AsyncClient, Client, HeadraceError, build_request
from headrace.client.retrying import Retrying
from tests.client.scripted_server import ScriptedServer, answer, fail, hang_before_answering
from tests.e2e.serving import eventually


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("headrace.client.retrying._PAUSE_S", (0.01, 0.02))
    for module in ("feeder", "many"):
        monkeypatch.setattr(f"headrace.client.{module}.POLL_S", 0.03)


def blocking(target, prompts, **options):
    with Client(target, retries=0) as client:
        yield from client.generate_many(prompts, **options)


def in_asyncio(target, prompts, **options):
    async def results():
        client = AsyncClient(target, retries=0)
        async with client, contextlib.aclosing(client.generate_many(prompts, **options)) as many:
            async for result in many:
                yield result

    async def take():
        return await anext(stream, None)

    with asyncio.Runner() as runner:
        stream = results()
        try:
            while (result := runner.run(take())) is not None:
                yield result
        finally:
            runner.get_loop().run_until_complete(stream.aclose())


@pytest.fixture(params=[blocking, in_asyncio])
def many(request):
    return request.param


def counted(lengths):
    return (build_request("x", max_tokens=length) for length in lengths)


def lengths(results):
    return [
        each.code if isinstance(each, HeadraceError) else len(each.token_ids) for each in results
    ]


def test_results_keep_their_order_and_the_window_is_bounded(server, many):
    taken, ahead = [], []

    def slow(server, request, context):
        eventually(lambda: len(server.calls) >= 20)
        threading.Event().wait(0.15)
        ahead.append(len(taken))
        yield from answer(server, request, context)

    server.script = [slow]
    prompts = counted(taken.append(length) or length for length in itertools.count(1))
    with contextlib.closing(many(server.target, prompts, max_ahead=20)) as results:
        assert lengths(itertools.islice(results, 50)) == [*range(1, 51)]
    assert ahead[0] <= 20 + 5  # the slow call is one of the first six


def test_a_failure_is_a_value_and_a_passing_one_is_retried(server, many):
    passing = [StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.RESOURCE_EXHAUSTED] * 2
    server.script = [*map(fail, passing), *[fail(StatusCode.INTERNAL)] * 2, answer]
    server.script += [fail(StatusCode.INVALID_ARGUMENT), *[fail(StatusCode.INTERNAL)] * 3]
    results = many(server.target, ["a", "b", "c", 4.5, "e"], max_ahead=1, max_tokens=2)
    refused = StatusCode.INVALID_ARGUMENT
    assert lengths(results) == [2, refused, StatusCode.INTERNAL, refused, 2]


def test_what_would_fail_every_prompt_is_raised(server, many):
    server.script = [answer, fail(StatusCode.UNAUTHENTICATED)]
    results = many(server.target, ["a", "b"], max_ahead=1)
    assert next(results).text
    with pytest.raises(HeadraceError, match="UNAUTHENTICATED"):
        next(results)
    server.script = [fail(StatusCode.UNAVAILABLE)] * 1000
    with pytest.raises(HeadraceError, match="UNAVAILABLE"):
        next(many(server.target, ["a"], patience_s=0.05))


def test_a_refusal_ends_an_outage():
    retrying = Retrying(600)
    assert retrying.pause_s(HeadraceError(StatusCode.UNAVAILABLE, ""), 0) and retrying.outage
    assert retrying.pause_s(HeadraceError(StatusCode.INVALID_ARGUMENT, ""), 0) is None
    assert retrying.outage is None


def test_it_outlasts_a_restart(many):
    with ScriptedServer() as first:
        results = many(first.target, counted(range(1, 21)), max_ahead=1)
        assert len(next(results).token_ids) == 1
    second = ScriptedServer(first.target.rpartition(":")[2])
    threading.Timer(0.1, second.__enter__).start()
    try:
        assert lengths(results) == [*range(2, 21)]
    finally:
        second.__exit__()


def test_closing_cancels_the_open_calls(server, many):
    def when_others_hang(server, request, context):
        eventually(lambda: len(server.calls) == 2)
        yield from answer(server, request, context)

    def by_prompt(server, request, context):
        act = when_others_hang if request.text == "a" else hang_before_answering
        return act(server, request, context)

    server.script = [by_prompt] * 2
    with contextlib.closing(many(server.target, ["a", "b"])) as results:
        next(results)
    assert server.cancelled.wait(30)


def test_the_iterables_error_comes_after_the_results_before_it(server, many):
    results = many(server.target, counted(6 // each for each in (1, 2, 0)))
    assert lengths(itertools.islice(results, 2)) == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert [*many(server.target, [])] == []


def test_an_async_iterable_may_wait_for_results(server):
    async def main():
        queue = asyncio.Queue()

        async def prompts():
            for length in (1, 2, 3):
                yield build_request("x", max_tokens=length)
                await queue.get()

        async with AsyncClient(server.target) as client:
            return [queue.put_nowait(0) or each async for each in client.generate_many(prompts())]

    assert lengths(asyncio.run(main())) == [1, 2, 3]


def test_mistakes_in_the_arguments_are_raised_at_once(server):
    with Client(server.target) as client:
        with pytest.raises(TypeError, match="iterable of prompts, not a str"):
            client.generate_many("one prompt")
        with pytest.raises(TypeError, match="unknown option: max_token"):
            client.generate_many(["a"], max_token=1)
        with pytest.raises(ValueError, match="max_ahead"):
            client.generate_many(["a"], max_ahead=0)
        (result,) = client.generate_many(counted([1]), seed=1)
        assert "give seed to it" in result.details
