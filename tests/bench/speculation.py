"""What speculation gains on real answers, and what it costs where it gains nothing.

python -m tests.bench.speculation record FILE          # SmolLM2's answers; needs no GPU
python -m tests.bench.speculation replay MODEL FILE    # MODEL, forced to give those answers
python -m tests.bench.speculation steps MODEL SOURCE   # a step's cost; SOURCE is as in --speculate
"""

import json
import statistics
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from headrace.cli import main as headrace
from headrace.client import Client
from headrace.wire.settings import EngineSettings
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served

LETTER = (
    "Dear neighbours, on Saturday the water will be turned off between eight in the morning and "
    "two in the afternoon, because the main pipe under the square has to be replaced. Please fill "
    "a few bottles the evening before. The road beside the school stays closed until Monday, and "
    "the bus will stop at the bridge instead. We are sorry for the trouble, and we thank you for "
    "your patience."
)
NOTES = (
    "The team meet on tuesday to discus the new warehouse. The roof is finish, but the doors has "
    "not arrive yet. Delivery is now expected in the second week of March. The electrician need "
    "two more days for the lights, and the floor can be painted after that. We agreed to move the "
    "opening to the first of April and to tell the customers this week."
)
CODE = '''def total_price(items, tax_rate):
    """Adds up the items and applies the tax."""
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("the quantity must be positive")
        total += item.price * item.quantity
    return round(total * (1 + tax_rate), 2)
'''
ORDERS = (
    "order 1041: oak table, 1 piece, shipped to Lyon\norder 1042: pine chair, 6 pieces, delayed\n"
    "order 1043: brass lamp, 2 pieces, shipped to Porto\norder 1044: wool rug, 1 piece, delayed\n"
    "order 1045: glass vase, 4 pieces, shipped to Ghent\n"
)
TASKS = {
    "quoting": [
        f"Rewrite this letter, changing Saturday to Sunday and nothing else.\n\n{LETTER}",
        f"Correct the spelling and grammar of this text.\n\n{NOTES}",
        f"Rename the variable total to amount in this function.\n\n{CODE}",
        f"Add type annotations to this function.\n\n{CODE}",
        f"Copy the lines of the orders that were shipped.\n\n{ORDERS}",
        f"Quote the sentences of this letter that tell people what will happen.\n\n{LETTER}",
    ],
    "chat": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "What should I think about before I get a dog?",
        "How does a water mill work?",
        "Suggest a dinner that I can cook in half an hour.",
        "What is the difference between weather and climate?",
    ],
}


def record(file):
    recorded = []
    with Served(real_checkpoint()) as server, Client(server.target) as client:
        for kind, texts in TASKS.items():
            for text in texts:
                prompt = client.tokenize([{"role": "user", "content": text}])
                answer = client.generate(prompt, temperature=0, max_tokens=256)
                print(f"--- {kind}: {len(answer.token_ids)} tokens\n{answer.text}")
                recorded.append({"kind": kind, "prompt": prompt, "answer": [*answer.token_ids]})
    Path(file).write_text(json.dumps(recorded))


def forced(model, file, **flags):
    env = {"FORCED_ANSWERS": file}
    return Served(model, device="auto", worker="tests.bench.forced_worker", env=env, **flags)


def replay(model, file):
    for flags in ({}, {"speculate": "ngram"}):
        with forced(model, file, **flags) as server:
            print(f"With {flags or 'no speculation'}")
            replay_on(server, file)
            print("No draft is right:", flush=True)
            headrace(["bench", "--workload", "AF", "--target", server.target])


def replay_on(server, file):
    recorded = json.loads(Path(file).read_text())
    with Client(server.target) as client:
        for kind in TASKS:
            tasks = [each for each in recorded if each["kind"] == kind]
            rounds = [[_seconds(client, task) for task in tasks] for _ in range(3)]
            seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
            tokens = [len(task["answer"]) for task in tasks]
            each = ", ".join(f"{n / s:.0f}" for n, s in zip(tokens, seconds, strict=True))
            print(f"{kind}: {sum(tokens) / sum(seconds):.1f} tokens/s ({each})", flush=True)


def _seconds(client, task):
    began, salt = time.perf_counter(), str(time.time_ns())
    options = {"max_tokens": len(task["answer"]), "ignore_eos": True, "temperature": 0}
    responses = list(client.stream(task["prompt"], cache_salt=salt, **options))
    seconds = time.perf_counter() - began
    assert [id for response in responses for id in response.token_ids] == task["answer"]
    return seconds


def steps(model, source):
    from headrace.worker.tools.rig import Rig

    settings = EngineSettings(speculate=source, max_running=32, kv_blocks=1024)
    steps_on(Rig(Path(model), settings))


def steps_on(rig):
    from headrace.worker.tools.rig import Step

    limits = rig.forward.limits.drafts

    def step_ms(plan):
        return 1e3 * statistics.median(result.step_s for result in rig.repeat(plan, 25)[5:])

    for rows, context in [(1, 576), (1, 8224), (4, 576), (10, 576)]:
        plan = replace(rig.plan(Step(rows, context + 16)), starts=[context] * rows)
        cells = [f"plain {(plain := step_ms(plan)):.2f} ms"]
        for drafts in (n for n in limits.counts if limits.allow(rows, n)):
            ratio = step_ms(replace(plan, slacks=[0] * rows, drafts=drafts)) / plain
            cells.append(f"{drafts} drafts {ratio:.3f}x")
        print(f"{rows} x {context} tokens:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    {"record": record, "replay": replay, "steps": steps}[sys.argv[1]](*sys.argv[2:])
