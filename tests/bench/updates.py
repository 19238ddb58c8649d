"""Times weight updates, sleep and waking through a real server, as a trainer on its GPU sees them.

python -m tests.bench.shapes qwen3-4b FOLDER
python -m tests.bench.updates FOLDER [--quantization fp8]

Each call is printed as it ends. The first of a kind may load kernels or pin memory.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from headrace.client import AdminClient, Client
from tests.e2e.serving import Served
from tests.worker.updating import log_on_failure

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
report = partial(print, flush=True)


def timed(name, call, *args, **options):
    began = time.perf_counter()
    result = call(*args, **options)
    report(f"{name:40}{time.perf_counter() - began:7.2f} s")
    return result


def used_gib(server):
    """Of the whole card, or on the CPU the worker's own."""
    if DEVICE == "cuda":
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**30
    memory = server.child("worker").memory_info()
    return (memory.rss - memory.shared) / 2**30


def measure(client, admin, held_gib, folder, tensors, rounds):
    """What needs CUDA IPC comes last, since a container may forbid it."""

    def ask():
        return list(client.generate([1, 2, 3], max_tokens=8, temperature=0, logprobs=0).logprobs)

    def update(how, weights, **options):
        timed(f"update {how}", admin.update_weights, weights, **options)

    def sleep(how, **options):
        timed(f"sleep, {how} the weights", admin.sleep, **options)
        report(
            f"  {(left := held_gib()):.2f} of {awake:.2f} GiB stay: {1 - left / awake:.1%} freed"
        )

    def wake():
        timed("wake", admin.wake)
        assert timed("the next answer", ask) == expected

    expected, awake, same_gpu = ask(), held_gib(), DEVICE == "cuda"
    for _ in range(rounds):
        update("from the folder", folder)
        assert ask() == expected
        sleep("keeping")
        wake()
    update("streamed", tensors)
    assert ask() == expected
    for _ in range(rounds):
        if same_gpu:
            update("by CUDA IPC", tensors, same_gpu=True)
            assert ask() == expected
        sleep("discarding", keep_weights=False)
        update("while asleep", tensors if same_gpu else folder, same_gpu=same_gpu)
        wake()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if not (files := sorted(given.folder.glob("*.safetensors"))):
        parser.error(f"{given.folder} has no weights")
    tensors = {name: each.to(DEVICE) for file in files for name, each in load_file(file).items()}
    report(
        f"{sum(each.nbytes for each in tensors.values()) / 2**30:.2f} GiB of weights on {DEVICE}"
    )
    trainers = used_gib(None) if DEVICE == "cuda" else 0
    flags = {"quantization": given.quantization} if given.quantization else {}
    with (
        Served(given.folder, admin=True, device=DEVICE, gpu_memory_fraction=0.8, **flags) as server,
        log_on_failure(server),
        Client(server.target) as client,
        AdminClient(server.target) as admin,
    ):

        def held_gib():
            return used_gib(server) - trainers

        measure(client, admin, held_gib, given.folder, tensors, given.rounds)


if __name__ == "__main__":
    main()
