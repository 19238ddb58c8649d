"""A long history's first token when it is computed, cached on the GPU, or restored from the host.

python -m tests.bench.offload MODEL

The sizes suit Qwen3-4B's shape, for which they take 18 GiB of the GPU and 32 of the host.
"""

import random
import statistics
import sys
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

from headrace.client import build_request
from tests.e2e.serving import Served

HISTORY, POOL, BLOCK = 8192, 131072, 16  # tokens
REPEATS, OTHER_STREAMS = 5, 8
FLAGS = {"device": "auto", "kv_blocks": POOL // BLOCK, "kv_offload_gib": 32}


def prompt(tokens, max_tokens=1):
    ids = random.choices(range(30_000), k=tokens)
    return build_request(ids, max_tokens=max_tokens, temperature=0, ignore_eos=True)


def first_token(server, request):
    """When it was sent, and when it was answered."""
    time.sleep(0.3)
    sent = time.perf_counter()
    next(call := server.stub.GenerateStream(request))
    answered = time.perf_counter()
    list(call)
    return sent, answered


@contextmanager
def other_streams(server):
    """Gives the times at which one of them got its tokens."""
    times, requests = [], [prompt(256, 4000) for _ in range(OTHER_STREAMS)]
    unwatched = [server.stub.Generate.future(each) for each in requests[1:]]
    watched, done = server.stub.GenerateStream(requests[0]), threading.Event()

    def watch():
        for _ in watched:
            times.append(time.perf_counter())
            if done.is_set():
                return

    (thread := threading.Thread(target=watch)).start()
    yield times
    time.sleep(0.2)
    done.set()
    thread.join()
    for call in (watched, *unwatched):
        call.cancel()


def mean_gap(times, start, end):
    return statistics.mean(b - a for a, b in pairwise(times) if b > start and a < end)


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(name, spans, times=None):
    line = f"{name}: first token after {spread([1e3 * (b - a) for a, b in spans], '.1f')} ms"
    for label, more_s in [("until then", 0), ("with the next 100 ms", 0.1)] if times else []:
        ratios = [mean_gap(times, a - 0.1, a) / mean_gap(times, a, b + more_s) for a, b in spans]
        line += f"; others {spread([1 - each for each in ratios], '.1%')} slower {label}"
    print(line, flush=True)


def measure(server):
    hits = -server.metric("host_cache_hits_total")
    # A turn adds a few tokens to its history. Beside others it has no answer to slow them.
    alone, beside = ([prompt(HISTORY + BLOCK, n) for _ in range(REPEATS)] for n in (64, 1))
    report("Alone, computed", [first_token(server, each) for each in alone])
    report("Alone, cached on the GPU", [first_token(server, each) for each in alone])
    with other_streams(server) as times:
        computed, cached = ([first_token(server, each) for each in beside] for _ in range(2))
    report("Beside others, computed", computed, times)
    report("Beside others, cached on the GPU", cached, times)
    for _ in range(POOL // HISTORY):
        server.stub.Generate(prompt(HISTORY))
    report("Alone, restored", [first_token(server, each) for each in alone])
    with other_streams(server) as times:
        restored = [first_token(server, each) for each in beside]
    report("Beside others, restored", restored, times)
    hits += server.metric("host_cache_hits_total")
    assert hits == 2 * REPEATS * HISTORY, f"only {hits:.0f} tokens came from the host"


if __name__ == "__main__":
    with Served(sys.argv[1], **FLAGS) as served:
        measure(served)
