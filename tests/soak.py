"""Twice the load that a server can take, with cancellations, bad requests and stalled readers.

python -m tests.soak MODEL [--minutes 10] [--set max_running=8 ...]

Half of the calls come over HTTP. It fails unless every call ends as documented, memory stays flat,
and the KV pool empties.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter

import aiohttp
import grpc
import psutil
import pynvml as nvml

from headrace.client import build_request
from headrace.v1 import inference_pb2 as api
from headrace.v1.inference_pb2_grpc import InferenceServiceStub
from tests.e2e.serving import Served

# Each kind of caller: its share of the calls, and how its call may end if it is not turned away.
KINDS = {
    "patient": (70, {"OK"}),
    "cancels": (10, {"OK", "CANCELLED"}),
    "hurried": (8, {"OK", "DEADLINE_EXCEEDED"}),
    "bad": (8, {"INVALID_ARGUMENT"}),
    "stalls": (4, {"OK", "DROPPED"}),
}
HTTP_ENDINGS = {400: "INVALID_ARGUMENT", 429: "TURNED_AWAY"}
WRITE_TIMEOUT_S = 2
# Caches and allocators settle in the first third.
MOST_GROWTH_BYTES = 32 << 20


class Load:
    def __init__(self, server):
        self.info = server.stub.GetModelInfo(api.GetModelInfoRequest())
        self.longest_prompt, self.longest_answer = (96, 24) if self.on_cpu else (1500, 256)
        self.stub = InferenceServiceStub(grpc.aio.insecure_channel(server.target))
        # A small window, or the transport would absorb a stalled reader's whole answer.
        narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 256)]
        self.narrow_stub = InferenceServiceStub(grpc.aio.insecure_channel(server.target, narrow))
        self.http = aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0))
        self.random = random.Random(0)
        self.prefix = self.ids(self.longest_prompt)
        self.endings = Counter()

    @property
    def on_cpu(self):
        return self.info.device == "cpu"

    def ids(self, count):
        return self.random.choices(range(self.info.vocab_size), k=count)

    def request(self, kind):
        """Its prompt, and its options."""
        draw = self.random
        size = draw.randint(1, self.longest_prompt)
        prompt = self.prefix[:size] + self.ids(4) if draw.random() < 0.3 else self.ids(size)
        options = {"max_tokens": draw.randint(1, self.longest_answer), "ignore_eos": True}
        options |= {"priority": draw.randint(0, 2), "temperature": 0}
        options |= draw.choice(
            [{}] * 4
            + [{"temperature": 0.8, "top_k": 20, "top_p": 0.9}] * 4
            + [{"repetition_penalty": 1.2, "stop": "e e"}, {"logprobs": 5, "prompt_logprobs": True}]
        )
        if kind == "bad":
            options |= draw.choice([{"top_p": float("nan")}, {"stop_token_ids": [-1]}])
        if kind == "stalls":
            options["logprobs"] = 20
        return prompt, options

    async def call(self, kind, transport="gRPC"):
        return await (self.call_grpc if transport == "gRPC" else self.call_http)(kind)

    async def call_http(self, kind):
        prompt, options = self.request(kind)
        echo = options.pop("prompt_logprobs", False)
        body = {"prompt": prompt, **options, "echo": echo, "return_token_ids": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        gives_up = {"cancels": "CANCELLED", "hurried": "DEADLINE_EXCEEDED"}.get(kind)
        try:
            async with (
                asyncio.timeout(self.random.uniform(0, 8) if gives_up else 300),
                self.http.post("/v1/completions", json=body) as response,
            ):
                if kind == "stalls" and response.ok:
                    await asyncio.sleep(10 * WRITE_TIMEOUT_S)
                data = await response.read()
        except TimeoutError:
            return gives_up or "TIMED_OUT"
        except aiohttp.ClientError:
            return "DROPPED"
        if not response.ok:
            return HTTP_ENDINGS.get(response.status, str(response.status))
        if not data.endswith(b"data: [DONE]\n\n"):
            return "INCOMPLETE"
        *chunks, last = (json.loads(event[6:]) for event in data.split(b"\n\n")[:-2])
        sent = sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
        return "OK" if sent == last["usage"]["completion_tokens"] else "INCOMPLETE"

    async def call_grpc(self, kind):
        stub = self.narrow_stub if kind == "stalls" else self.stub
        timeout_s = self.random.uniform(0, 8) if kind == "hurried" else 300
        prompt, options = self.request(kind)
        call = stub.GenerateStream(build_request(prompt, **options), timeout=timeout_s)
        try:
            if kind == "cancels":
                await asyncio.sleep(self.random.uniform(0, 8))
                if call.cancel():
                    return "CANCELLED"
            if kind == "stalls":
                await asyncio.sleep(10 * WRITE_TIMEOUT_S)
            responses = [response async for response in call]
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                return error.code().name
            pushback = error.trailing_metadata().get("grpc-retry-pushback-ms")
            return "TURNED_AWAY" if pushback else "DROPPED"
        sent = sum(len(response.token_ids) for response in responses)
        return "OK" if sent == responses[-1].usage.output_tokens else "INCOMPLETE"

    async def capacity(self, seconds):
        """Calls answered each second, with the batch kept full."""

        async def keep_calling():
            answered = 0
            while time.monotonic() < began + seconds:
                answered += await self.call("patient") == "OK"
            return answered

        began = time.monotonic()
        answered = await asyncio.gather(*(keep_calling() for _ in range(self.info.max_running)))
        return sum(answered) / (time.monotonic() - began)

    async def offer(self, rate, seconds):
        async def record(kind):
            transport = self.random.choice(["gRPC", "HTTP"])
            ending = await self.call(kind, transport)
            self.endings[transport, kind, ending] += 1

        due = time.monotonic()
        end = due + seconds
        async with asyncio.TaskGroup() as calls:
            while (due := due + self.random.expovariate(rate)) < end:
                await asyncio.sleep(due - time.monotonic())
                (kind,) = self.random.choices([*KINDS], [share for share, _ in KINDS.values()])
                calls.create_task(record(kind))


def gpu_bytes_of(process):
    nvml.nvmlInit()
    gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    users = [user for gpu in gpus for user in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    # In a container, NVML gives the host's process ids, and then all users count.
    ours = [user for user in users if user.pid == process.pid] or users
    return sum(user.usedGpuMemory or 0 for user in ours)


def memory_of(server, on_cpu):
    processes = {"server": psutil.Process(server.process.pid)}
    processes |= {name: server.child(name) for name in ("scheduler", "worker")}
    used = {name: process.memory_info().rss for name, process in processes.items()}
    return used if on_cpu else used | {"GPU": gpu_bytes_of(processes["worker"])}


async def soak(server, seconds):
    load = Load(server)
    capacity = await load.capacity(min(20, seconds / 15))
    print(f"Capacity is {capacity:.1f} calls a second; offering twice that", flush=True)
    offering, samples = asyncio.create_task(load.offer(2 * capacity, seconds)), []
    for _ in range(30):
        await asyncio.sleep(seconds / 30)
        samples.append(await asyncio.to_thread(memory_of, server, load.on_cpu))
    await offering
    await load.http.close()
    server.wait_until_idle()
    print(
        f"The pool is empty again, after {server.metric('num_preemptions_total'):.0f} preemptions"
    )

    faults = [f"an error was logged: {line}" for line in server.logs(level="error")]
    for (transport, kind, ending), count in sorted(load.endings.items()):
        print(f"{transport} {kind:8} {ending:18} {count:6}")
        if ending not in KINDS[kind][1] | {"TURNED_AWAY"}:
            faults.append(f"{count} {kind} calls over {transport} ended {ending}")
    for name in samples[0]:
        middle, last = (min(each[name] for each in samples[at : at + 5]) for at in (10, 25))
        print(f"{name} memory: {middle >> 20} MiB after a third, {last >> 20} MiB at the end")
        if last - middle > MOST_GROWTH_BYTES:
            faults.append(f"{name} memory grew")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--set", nargs="+", default=[], metavar="SETTING=VALUE")
    args = parser.parse_args()
    flags = {"device": "auto", "max_waiting": 64, "write_timeout_s": WRITE_TIMEOUT_S}
    flags |= {
        "queue_timeout_s": 10,
        "http_port": 0,
        **dict(each.split("=", 1) for each in args.set),
    }
    with Served(args.model, **flags) as server:
        faults = asyncio.run(soak(server, 60 * args.minutes))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
