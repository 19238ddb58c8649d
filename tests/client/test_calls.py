"""Retries, cancellation and metadata, the same for both clients."""

import asyncio
import pickle
import subprocess
import sys
import time

import pytest
from grpc import StatusCode

from headrace.client import AsyncClient, Client, HeadraceError, Tls, build_request
from tests.client.scripted_server import fail, hang, hang_before_answering
from tests.e2e.serving import eventually


def read_sync(target, into, prompt="hi", call=None, **options):
    with Client(target, **options) as client:
        for response in client.stream(prompt, **(call or {})):
            into.append(response.text)


def read_async(target, into, prompt="hi", call=None, **options):
    async def read():
        async with AsyncClient(target, **options) as client:
            async for response in client.stream(prompt, **(call or {})):
                into.append(response.text)

    asyncio.run(read())


@pytest.fixture(params=[read_sync, read_async])
def read(request):
    return request.param


RETRIED = [StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED, StatusCode.CANCELLED]


def test_refusals_before_the_first_token_are_retried(server, read):
    server.script = [*map(fail, RETRIED)]
    read(server.target, texts := [])
    assert texts == ["0 ", "1 ", "end"]
    assert len(server.calls) == 4


@pytest.mark.parametrize("stack", ["sync", "async"])
def test_a_callers_own_cancel_is_not_retried(server, stack):
    server.script = [hang_before_answering]

    def cancel_and_linger(cancel):
        eventually(lambda: server.calls)
        cancel()
        assert server.cancelled.wait(30)
        time.sleep(1)  # five times the first backoff, with the channel still open

    async def cancel_a_task():
        async with AsyncClient(server.target) as client:
            task = asyncio.create_task(client.generate("hi"))
            on_loop = task.get_loop().call_soon_threadsafe
            await asyncio.to_thread(cancel_and_linger, lambda: on_loop(task.cancel))
            assert task.cancelled()

    if stack == "async":
        asyncio.run(cancel_a_task())
    else:
        with Client(server.target) as client:
            cancel_and_linger(client._stub.GenerateStream(build_request("hi")).cancel)
    assert len(server.calls) == 1


def test_a_long_prompt_is_retried_too(server, read):
    server.script = [fail(StatusCode.UNAVAILABLE, pushback_ms=1)]
    read(server.target, [], prompt="x" * 1_000_000)
    assert len(server.calls) == 2


@pytest.mark.parametrize("code", RETRIED)
def test_nothing_is_retried_after_the_first_token(server, read, code):
    server.script = [fail(code, after_tokens=1)]
    with pytest.raises(HeadraceError, match=f"{code.name}: as scripted"):
        read(server.target, texts := [])
    assert texts == ["0 "]
    assert len(server.calls) == 1


def test_a_bad_request_is_not_retried(server, read):
    server.script = [fail(StatusCode.INVALID_ARGUMENT)]
    with pytest.raises(HeadraceError) as raised:
        read(server.target, [])
    assert (raised.value.code, raised.value.retry_after_s) == (StatusCode.INVALID_ARGUMENT, None)
    assert len(server.calls) == 1


def test_a_retry_waits_out_the_pushback(server, read):
    # Without the pushback, the first retry would come long before the deadline.
    server.script = [fail(StatusCode.RESOURCE_EXHAUSTED, pushback_ms=60_000)]
    with pytest.raises(HeadraceError, match="DEADLINE_EXCEEDED"):
        read(server.target, [], call={"timeout_s": 1})
    assert len(server.calls) <= 1


@pytest.mark.parametrize("retries", [0, 2, 4])
def test_the_last_refusal_is_raised_with_its_pushback(server, read, retries):
    server.script = [fail(StatusCode.RESOURCE_EXHAUSTED, pushback_ms=5)] * 9
    with pytest.raises(HeadraceError) as raised:
        read(server.target, [], retries=retries)
    assert raised.value.retry_after_s == 0.005
    assert len(server.calls) == retries + 1
    assert pickle.loads(pickle.dumps(raised.value)).code is StatusCode.RESOURCE_EXHAUSTED


def test_whole_answers_are_retried(server):
    server.script = [fail(StatusCode.UNAVAILABLE, pushback_ms=1)]
    with Client(server.target) as client:
        assert client.generate("hi").text == "0 1 end"


def test_the_token_and_metadata_are_sent(server, read):
    call = {"metadata": {"X-Request-Id": "r1"}}
    read(server.target, [], call=call, token="secret", metadata={"tenant": "a"})
    wanted = {"authorization": "Bearer secret", "tenant": "a", "x-request-id": "r1"}
    assert wanted.items() <= server.calls[0].metadata.items()


def test_tokenize_can_leave_out_the_generation_prompt(tiny):
    async def tokenize(**options):
        async with AsyncClient(tiny.target) as client:
            return await client.tokenize(chat, **options)

    chat = [{"role": "user", "content": "hi"}]
    with Client(tiny.target) as client:
        opened, closed = client.tokenize(chat), client.tokenize(chat, add_generation_prompt=False)
        assert opened == closed + client.tokenize("<|im_start|>assistant\n")
    assert asyncio.run(tokenize(add_generation_prompt=False)) == closed


def test_leaving_the_loop_cancels_the_call(server):
    server.script = [hang]
    with Client(server.target) as client:
        for _ in client.stream("hi"):
            break
        assert server.cancelled.wait(30)


@pytest.mark.parametrize("how", ["break", "cancel"])
def test_leaving_the_async_loop_cancels_the_call(server, how):
    server.script = [hang]

    async def leave():
        began = asyncio.Event()

        async def read(client):
            async for _ in client.stream("hi"):
                began.set()
                if how == "break":
                    break

        async with AsyncClient(server.target) as client:
            task = asyncio.create_task(read(client))
            await began.wait()
            task.cancel()
            return await asyncio.to_thread(server.cancelled.wait, 30)

    assert asyncio.run(leave())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"retries": 5}, "from 0 to 4"),
        ({"keepalive_s": 0}, "keepalive_s must be None or 1 to"),
        ({"token": "secret\n"}, "printable ASCII"),
        ({"tls": Tls(ca=__file__)}, "holds no PEM certificate"),
        ({"tls": Tls(cert=__file__, key=__file__)}, "not a PEM certificate and its"),
    ],
)
def test_bad_options_are_refused_before_any_call(options, message):
    with pytest.raises(ValueError, match=message):
        Client(**options)


def test_the_clients_import_only_grpc_and_protobuf():
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; before = set(sys.modules); "
        "import headrace.client; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    names = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "grpc" in names
    assert not names & {"torch", "transformers", "numpy", "msgspec"}
