"""A worker with no model: it answers each prompt with that prompt, over and over.

So a test chooses the tokens that the server must handle, and a benchmark sees the server alone.
ECHO_STEP_S is a step's duration. Loading lasts for as long as the file ECHO_HOLD_FILE exists.
"""

import array
import contextlib
import json
import os
import time
from pathlib import Path

from headrace.wire.channel import Channel
from headrace.wire.child import become_child
from headrace.wire.plan import (
    TOKEN_TYPECODE,
    CacheSpec,
    Capacity,
    Logprobs,
    Result,
    Vocabulary,
    VocabularyLoaded,
    WorkerOrder,
)


def main():
    launch = become_child()
    settings, step_s = launch.settings, float(os.environ["ECHO_STEP_S"])
    config = json.loads(Path(launch.checkpoint, "config.json").read_text())
    while os.path.exists(os.environ.get("ECHO_HOLD_FILE", "")):
        time.sleep(0.02)
    channel = Channel(launch.channels[0], WorkerOrder)
    channel.send(
        Capacity(
            vocab_size=config["vocab_size"],
            max_model_len=settings.max_model_len or 1 << 20,
            max_running=settings.max_running or 16,
            max_batch_tokens=settings.max_batch_tokens or 8192,
            block_size=settings.block_size,
            caches=(CacheSpec(None, settings.kv_blocks or 1 << 17),),
        )
    )
    rows = {}
    while True:
        plan = channel.receive()
        if isinstance(plan, Vocabulary):
            channel.send(VocabularyLoaded())
            continue
        for join in plan.joins:
            prompt = array.array(TOKEN_TYPECODE, join.tokens)[: join.prompt_len]
            rows[join.row] = prompt, join.sampling.logprobs
        result = Result(tokens=[], counts=[1] * sum(plan.samples), step_s=step_s)
        runs = zip(plan.rows, plan.starts, plan.counts, plan.samples, strict=True)
        for row, start, count, samples in runs:
            prompt, top = rows[row]
            if samples:
                result.tokens.append(prompt[(start + count) % len(prompt)])
                if top is not None:
                    result.logprobs[len(result.tokens) - 1] = Logprobs(
                        -1.0, [*range(top)], [-1.0] * top
                    )
        if step_s:
            time.sleep(step_s)
        channel.send(result)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main()
