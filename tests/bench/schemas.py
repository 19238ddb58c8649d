"""How real schemas fare: accepted, ended with STOP, valid, and how fast against free text.

python -m tests.bench.schemas FILE --device cuda   # on real weights
python -m tests.bench.schemas FILE --walks 20      # with no model: random walks through the masks

Each line of FILE is a JSON object with a "name" and a "schema".
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from headrace.server.refusal import Refusal
from headrace.v1 import inference_pb2 as api
from tests.checkpoints import REAL_MODEL, real_checkpoint
from tests.e2e.serving import Served
from tests.grammars import matcher_of, violation, walk

ASK = "Write an example of JSON that follows this schema. Answer with the JSON alone.\n\n"


def request_for(case, options, constrained=True, max_tokens=None):
    schema = json.dumps(case["schema"])
    return api.GenerateRequest(
        chat={"messages": [{"role": "user", "content": ASK + schema}]},
        constraint={"json_schema": schema} if constrained else None,
        sampling={"temperature": options.temperature, "seed": case["seed"]},
        stopping={"max_tokens": max_tokens or options.max_tokens},
    )


def share(part, whole):
    return f"{len(part)} of {len(whole)} ({len(part) / max(len(whole), 1):.1%})"


def judge(server, cases, options):
    """Prints the shares, and returns the cases that ended with STOP, each with its length."""

    def answer(case):
        try:
            return case, server.stub.Generate(request_for(case, options))
        except grpc.RpcError as error:
            print(f"{error.code().name} {case['name']}: {error.details()}")
            return None

    with ThreadPoolExecutor(options.callers) as pool:
        accepted = [*filter(None, pool.map(answer, cases))]
    stopped, valid = [], []
    for case, response in accepted:
        if response.finish_reason != api.FINISH_REASON_STOP:
            print(f"LENGTH {case['name']}: ...{response.text[-80:]!r}")
            continue
        stopped.append((case, len(response.token_ids)))
        if problem := violation(case["schema"], response.text):
            print(f"INVALID {case['name']}: {problem[:200]}")
        else:
            valid.append(case)
    print(f"accepted and answered: {share(accepted, cases)}")
    print(f"ended with STOP within {options.max_tokens} tokens: {share(stopped, accepted)}")
    print(f"valid, formats included: {share(valid, stopped)}")
    return stopped


def time_one_stream(server, stopped, options):
    """Each prompt is answered both ways in turn; free text is held to the same length."""
    totals = {True: [0, 0.0, 0.0], False: [0, 0.0, 0.0]}
    for index, (case, length) in enumerate(stopped):
        # Whichever comes first meets the prompt's length and text with cold caches.
        for constrained in (False, True) if index % 2 else (True, False):
            request = request_for(case, options, constrained, None if constrained else length)
            request.stopping.ignore_eos = not constrained
            request.cache_salt = f"timed {constrained}"  # so that neither finds the other's prompt
            began = time.perf_counter()
            response = server.stub.Generate(request)
            length, timings = len(response.token_ids), response.timings
            totals[constrained][0] += length
            totals[constrained][1] += timings.total_s - timings.first_token_s
            totals[constrained][2] += time.perf_counter() - began
    print(f"at one stream, over {len(stopped)} schemas and {totals[True][0]} tokens:")
    for what, column, firsts in (("after the first token", 1, len(stopped)), ("whole calls", 2, 0)):
        ours, free = ((each[0] - firsts) / each[column] for each in totals.values())
        print(f"  {what}: JSON {ours:.1f}, free text {free:.1f} tokens/s: {ours / free:.2f} times")


def walk_through(cases, walks):
    accepted, ended, valid = [], [], []
    for case in cases:
        try:
            matcher = matcher_of(json_schema=json.dumps(case["schema"]))
        except Refusal as refusal:
            print(f"refused {case['name']}: {refusal.details}")
            continue
        if matcher.is_error():
            print(f"refused {case['name']}: {matcher.get_error().splitlines()[0]}")
            continue
        accepted.append(case)
        draw = random.Random(case["seed"])
        for text in filter(None, (walk(matcher, draw) for _ in range(walks))):
            ended.append(text)
            if problem := violation(case["schema"], text):
                print(f"INVALID {case['name']}: {problem[:200]}")
            else:
                valid.append(text)
    print(f"accepted: {share(accepted, cases)}")
    print(f"walks that ended: {share(ended, accepted * walks)}")
    print(f"valid, formats included: {share(valid, ended)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=REAL_MODEL, help="a folder, or a name on the Hub")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", type=int, help="use a seeded sample of so many schemas")
    parser.add_argument("--timed", type=int, default=60, help="schemas to time at one stream")
    parser.add_argument("--callers", type=int, default=64, help="at once, while judging")
    parser.add_argument("--max-tokens", type=int, default=2000)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--walks", type=int, help="for each schema, in place of a model")
    parser.add_argument("--flag", action="append", default=[], help="the server's, as NAME=VALUE")
    options = parser.parse_args()
    lines = options.file.read_text().splitlines()
    cases = [json.loads(line) | {"seed": seed} for seed, line in enumerate(lines)]
    random.Random(0).shuffle(cases)
    cases = cases[: options.limit]
    if options.walks:
        return walk_through(cases, options.walks)
    flags = {"device": options.device, "max_running": options.callers, "queue_timeout_s": 3600}
    flags |= dict(each.split("=", 1) for each in options.flag)
    folder = options.model if Path(options.model).is_dir() else real_checkpoint(options.model)
    with Served(folder, **flags) as server:
        stopped = judge(server, cases, options)
        if timed := stopped[: options.timed]:
            time_one_stream(server, timed, options)


if __name__ == "__main__":
    main()
