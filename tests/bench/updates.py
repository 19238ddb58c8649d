"""Times weight updates, sleep and waking through a real server, as a trainer on its GPU sees them.

python -m tests.bench.updates FOLDER [--quantization fp8]

Each line has the first time, which may load kernels or pin memory, and the median of the rest.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

from headrace.client import AdminClient, Client
from tests.e2e.serving import Served

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Times(defaultdict):
    @contextmanager
    def of(self, name):
        began = time.perf_counter()
        yield
        self[name].append(time.perf_counter() - began)


def used_bytes(server):
    """Of the whole card, or on the CPU the worker's own."""
    if DEVICE == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    memory = server.child("worker").memory_info()
    return memory.rss - memory.shared


def measure(server, client, admin, folder, tensors, rounds):
    def ask():
        return list(client.generate([1, 2, 3], max_tokens=8, temperature=0, logprobs=0).logprobs)

    times, expected, asleep = Times(list), ask(), {}
    for turn in range(rounds):
        routes = {"from the folder": (folder, False)}
        routes |= {"by CUDA IPC": (tensors, True)} if DEVICE == "cuda" else {}
        routes |= {} if turn else {"streamed": (tensors, False)}
        for name, (weights, same_gpu) in routes.items():
            with times.of(f"update {name}"):
                admin.update_weights(weights, same_gpu=same_gpu)
            assert ask() == expected
    for keeps in [True] * rounds + [False] * rounds:
        how = "keeping the weights" if keeps else "discarding them"
        with times.of(f"sleep, {how}"):
            admin.sleep(keep_weights=keeps)
        asleep[how] = used_bytes(server)
        if not keeps:
            with times.of("update while asleep"):
                admin.update_weights(
                    tensors if DEVICE == "cuda" else folder, same_gpu=DEVICE == "cuda"
                )
        with times.of(f"wake, after {how}"):
            admin.wake()
        with times.of("the next answer"):
            assert ask() == expected
    return times, asleep


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    files = sorted(given.folder.glob("*.safetensors"))
    tensors = {name: each.to(DEVICE) for file in files for name, each in load_file(file).items()}
    trainers = used_bytes(None) if DEVICE == "cuda" else 0
    flags = {"quantization": given.quantization} if given.quantization else {}
    with (
        Served(given.folder, admin=True, device=DEVICE, gpu_memory_fraction=0.8, **flags) as server,
        Client(server.target) as client,
        AdminClient(server.target) as admin,
    ):
        awake = used_bytes(server) - trainers
        times, asleep = measure(server, client, admin, given.folder, tensors, given.rounds)
    print(f"{sum(each.nbytes for each in tensors.values()) / 2**30:.2f} GiB of weights on {DEVICE}")
    for name, (first, *rest) in times.items():
        print(f"{name:40}{first:7.2f} s" + (f"{statistics.median(rest):7.2f} s" if rest else ""))
    print(f"awake, the server holds {awake / 2**30:.2f} GiB")
    for how, used in asleep.items():
        left = used - trainers
        print(f"asleep and {how}, {left / 2**30:.2f} GiB: {1 - left / awake:.1%} is freed")


if __name__ == "__main__":
    main()
