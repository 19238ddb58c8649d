"""What the server process costs, measured with a worker that has no model.

    python -m tests.bench.server_cost [--streams 512] [--clients 4] [--http chat]

It wants a core each for the server, the scheduler, the worker and every client process.
"""

import argparse
import asyncio
import functools
import json
import multiprocessing
import statistics
import time

import aiohttp
import grpc
import psutil

from headrace.v1.inference_pb2 import GenerateRequest
from headrace.v1.inference_pb2_grpc import InferenceServiceStub
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served

SENTENCE = "A headrace carries water to the wheel, and the café's mill turns all day 🙂. "
CHAT = [{"role": "user", "content": SENTENCE}]
# By API: its route, its prompt, and its names for the most tokens and for stop strings.
HTTP_APIS = {
    "chat": ("/v1/chat/completions", {"messages": CHAT}, "max_tokens", "stop"),
    "completions": ("/v1/completions", {"prompt": SENTENCE}, "max_tokens", "stop"),
    "responses": ("/v1/responses", {"input": CHAT}, "max_output_tokens", "stop"),
    "messages": ("/v1/messages", {"messages": CHAT}, "max_tokens", "stop_sequences"),
}


def request(max_tokens, **prompt):
    stopping = {"max_tokens": max_tokens, "ignore_eos": True, "stop": ["the end"]}
    return GenerateRequest(**prompt, stopping=stopping)


def read_streams(target, streams, max_tokens):
    """In a client process: the number of messages that brought the tokens."""

    async def read(stub):
        call = stub.GenerateStream(request(max_tokens, text=SENTENCE))
        sizes = [len(response.token_ids) async for response in call]
        assert sum(sizes) == max_tokens
        return len(sizes)

    async def read_all():
        async with grpc.aio.insecure_channel(target) as channel:
            stub = InferenceServiceStub(channel)
            return sum(await asyncio.gather(*(read(stub) for _ in range(streams))))

    return asyncio.run(read_all())


def read_http_streams(url, api, streams, max_tokens):
    """The same over HTTP. It parses only a stream's end, to leave the cores to the server."""
    route, prompt, most, stop = HTTP_APIS[api]
    body = {**prompt, most: max_tokens, stop: ["the end"], "ignore_eos": True, "stream": True}
    if api in ("chat", "completions"):
        body["stream_options"] = {"include_usage": True}

    async def read(session):
        async with session.post(url + route, json=body, raise_for_status=True) as response:
            events = (await response.read()).split(b"\n\n")
        last = json.loads(
            next(e for e in reversed(events) if b'"usage"' in e).split(b"data: ", 1)[1]
        )
        usage = last.get("response", last)["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == max_tokens
        return len(events) - 1

    async def read_all():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return sum(await asyncio.gather(*(read(session) for _ in range(streams))))

    return asyncio.run(read_all())


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def throughput(server, read, pool, clients, streams, max_tokens):
    process = psutil.Process(server.process.pid)
    shares = [(len(range(i, streams, clients)), max_tokens) for i in range(clients)]
    began, cpu_before = time.perf_counter(), cpu_s(process)
    messages = sum(pool.starmap(read, shares, chunksize=1))
    wall_s, tokens = time.perf_counter() - began, streams * max_tokens
    return (
        f"{max_tokens:6} tokens a stream: {tokens / wall_s:9,.0f} tokens/s, "
        f"{(cpu_s(process) - cpu_before) / tokens * 1e6:5.1f} µs of server CPU a token, "
        f"{tokens / messages:6.1f} tokens a message"
    )


def first_token(server):
    prompts = {
        "512 token ids": {"token_ids": {"ids": range(100, 612)}},
        "8,192 token ids": {"token_ids": {"ids": range(100, 8292)}},
        "a sentence": {"text": SENTENCE},
        "a one-sentence chat": {"chat": {"messages": [{"role": "user", "content": SENTENCE}]}},
        "2 kB of text": {"text": SENTENCE * 25},
    }
    stub = server.stub
    for name, prompt in prompts.items():
        message, times = request(1, **prompt), []
        for _ in range(300):
            began = time.perf_counter()
            call = stub.GenerateStream(message)
            next(call)
            times.append(time.perf_counter() - began)
            list(call)
        print(f"  {name:20} {statistics.median(times) * 1e3:.2f} ms")


def idle(server, seconds=10):
    processes = [psutil.Process(server.process.pid), server.child("scheduler")]
    time.sleep(1)
    before = sum(map(cpu_s, processes))
    time.sleep(seconds)
    share = (sum(map(cpu_s, processes)) - before) / seconds
    print(f"Idle, server and scheduler together: {share:.2%} of a core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--clients", type=int, default=4, help="client processes")
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--step-ms", type=float, default=0, help="the worker's time for a step")
    parser.add_argument("--model", help="a folder, for its tokenizer (default: SmolLM2's)")
    parser.add_argument("--http", choices=HTTP_APIS, help="stream over this API, and not gRPC")
    args = parser.parse_args()
    flags = {"max_running": args.streams, "kv_blocks": 1 << 18, "echo_step_s": args.step_ms / 1e3}
    flags |= {"http_port": 0} if args.http else {}
    with (
        multiprocessing.get_context("spawn").Pool(args.clients) as pool,
        Served(args.model or real_checkpoint(), **flags) as server,
    ):
        read = functools.partial(read_streams, server.target)
        if args.http:
            read = functools.partial(read_http_streams, server.url, args.http)
        throughput(server, read, pool, args.clients, args.streams, 16)  # warms the clients up
        print(f"{args.streams} streams:")
        for max_tokens in args.lengths:
            print(throughput(server, read, pool, args.clients, args.streams, max_tokens))
        if not args.http:
            print("Median time to first token, through the client and all three processes:")
            first_token(server)
        idle(server)


if __name__ == "__main__":
    main()
