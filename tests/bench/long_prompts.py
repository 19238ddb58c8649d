"""Sends long prompts beside running streams, on default flags and with --max-step-ms.

python -m tests.bench.long_prompts MODEL [--prompts 32768 131000] [--max-step-ms 25]

MODEL is a folder, which is served with YaRN x4, on a GPU if there is one. Without weights in it,
they are random. A large --max-step-ms, such as 100000, shows what no limit would give.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import grpc
import numpy as np

from headrace.client import build_request
from headrace.v1.inference_pb2 import GetModelInfoRequest
from tests.e2e.serving import Served, eventually

FACTOR = 4
STREAM_PROMPT_TOKENS = 128


def with_yarn(model, folder, context):
    """The model's files in `folder`, with a config that stretches it to `context`."""
    fields = json.loads((model / "config.json").read_text())
    yarn = {"rope_type": "yarn", "factor": FACTOR}
    yarn["original_max_position_embeddings"] = context // FACTOR
    fields.get("text_config", fields)["rope_scaling"] = yarn
    (folder / "config.json").write_text(json.dumps(fields))
    for file in model.resolve().iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    return folder


def measure(stub, prompt_tokens, streams):
    """The seconds to the prompt's first token, and the streams' gaps while it waited."""
    info = stub.GetModelInfo(GetModelInfoRequest())

    def request(length, max_tokens):
        ids = random.choices(range(info.vocab_size), k=length)
        return build_request(ids, max_tokens=max_tokens, ignore_eos=True, temperature=1)

    def follow(call, times):
        try:
            for response in call:
                if response.token_ids:
                    times.append(time.monotonic())
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.CANCELLED:
                raise
        else:
            raise SystemExit("a stream ended before the long prompt did")

    def wait_for_streams(since):
        eventually(
            lambda: (
                any(each.done() for each in following)
                or all(times and times[-1] > since for times in arrivals)
            )
        )

    long, arrivals = request(prompt_tokens, 1), [[] for _ in range(streams)]
    endless = info.max_sequence_len - STREAM_PROMPT_TOKENS
    calls = [stub.GenerateStream(request(STREAM_PROMPT_TOKENS, endless)) for _ in arrivals]
    with ThreadPoolExecutor(streams) as pool:
        following = [pool.submit(follow, *each) for each in zip(calls, arrivals, strict=True)]
        try:
            wait_for_streams(since=0)
            sent = time.monotonic()
            stub.Generate(long)
            answered = time.monotonic()
            wait_for_streams(since=answered)
        finally:
            for call in calls:
                call.cancel()
    for each in following:
        each.result()
    pairs = (pair for times in arrivals for pair in pairwise(times))
    return answered - sent, [end - start for start, end in pairs if end > sent and start < answered]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompts", type=int, nargs="+", default=[32768, 131000])
    parser.add_argument("--max-step-ms", type=float, nargs="*", default=[25])
    parser.add_argument("--streams", type=int, default=8)
    args = parser.parse_args()
    context = 1 << max(args.prompts).bit_length()
    flags = {"device": "auto", "max_model_len": context}
    flags["random_weights"] = not any(args.model.glob("*.safetensors"))
    with tempfile.TemporaryDirectory() as folder:
        model = with_yarn(args.model, Path(folder), context)
        for limit in [None, *args.max_step_ms]:
            print(f"--max-step-ms {limit:g}" if limit else "Default flags", flush=True)
            with Served(model, **flags, **({"max_step_ms": limit} if limit else {})) as server:
                print(*(each for each in server.lines if "timed steps" in each), end="")
                for tokens in args.prompts:
                    first_s, gaps = measure(server.stub, tokens, args.streams)
                    median, p99, longest = 1e3 * np.percentile(gaps, [50, 99, 100])
                    print(
                        f"  {tokens} tokens: the first after {first_s:.2f} s; gaps of "
                        f"{median:.1f} ms, p99 {p99:.1f}, the longest {longest:.1f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
