"""The clients' pings find a frozen server, and do not get a healthy call cut."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.client import AsyncClient, Client, HeadraceError
from tests.e2e.serving import PATIENCE_S, Served, eventually

PINGING = {"keepalive_s": 1, "retries": 0}
# Calls that are silent for 5 s. By then gRPC's defaults have stopped pinging, or hung up for it.
STEP_S, SILENT_TOKENS = 0.05, 100


def generate_sync(target, tokens):
    with Client(target, **PINGING) as client:
        return client.generate([70], max_tokens=tokens, timeout_s=PATIENCE_S / 3)


def generate_async(target, tokens):
    async def generate():
        async with AsyncClient(target, **PINGING) as client:
            return await client.generate([70], max_tokens=tokens, timeout_s=PATIENCE_S / 3)

    return asyncio.run(generate())


def test_a_silent_call_lives_until_its_server_freezes(tiny_folder):
    clients = generate_sync, generate_async
    with ThreadPoolExecutor() as pool, Served(tiny_folder, echo_step_s=STEP_S) as server:
        long_calls = [pool.submit(each, server.target, 2000) for each in clients]
        eventually(lambda: server.metric("num_requests_running") == 2)
        assert generate_sync(server.target, SILENT_TOKENS).token_ids == [70] * SILENT_TOKENS
        assert not any(call.done() for call in long_calls)
        server.process.send_signal(signal.SIGSTOP)
        for call in long_calls:
            with pytest.raises(HeadraceError, match="UNAVAILABLE"):
                call.result()
