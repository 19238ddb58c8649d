"""What speculation gains on real answers, and what it costs where it gains nothing.

python -m tests.bench.speculation record FILE          # SmolLM2's answers; needs no GPU
python -m tests.bench.speculation replay MODEL FILE    # MODEL, forced to give those answers
python -m tests.bench.speculation steps MODEL SOURCE   # a step's cost; SOURCE is as in --speculate
python -m tests.bench.speculation heads [mtp] [dflash] [small]

`heads` serves Qwen3.5-4B's shape with MTP and Qwen3-4B's with DFlash, with random weights and
forced acceptance, and compares each with a server that has no head. The two take turns, and need
about 50 GB of a card. `small` only shows that it runs.
"""

import json
import operator
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from headrace.bench.senders import Senders
from headrace.bench.workloads import Lane
from headrace.cli import main as headrace
from headrace.client import Client, build_request
from headrace.client.connection import Connection
from headrace.wire.settings import EngineSettings
from tests.e2e.serving import Served, eventually

# Each sender process imports this file, so whatever needs torch is imported where it is used.

START_S = 600  # a first start compiles every kernel, of the model and of its head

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
    from tests.checkpoints import real_checkpoint

    recorded = []
    with Served(real_checkpoint()) as server, Client(server.target) as client:
        for kind, texts in TASKS.items():
            for text in texts:
                prompt = client.tokenize([{"role": "user", "content": text}])
                answer = client.generate(prompt, temperature=0, max_tokens=256)
                print(f"--- {kind}: {len(answer.token_ids)} tokens\n{answer.text}")
                recorded.append({"kind": kind, "prompt": prompt, "answer": [*answer.token_ids]})
    Path(file).write_text(json.dumps(recorded))


def launch(model, file, **flags):
    flags |= {"worker": "tests.bench.forced_worker", "env": {"FORCED_ANSWERS": file}}
    return Served(model, wait=False, device="auto", **flags)


def wait_until_ready(server):
    eventually(lambda: server.logs("ready") or server.process.poll() is not None, START_S)
    server.wait_for_log("ready")


@contextmanager
def forced(model, file, **flags):
    with launch(model, file, **flags) as server:
        wait_until_ready(server)
        yield server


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

    settings = EngineSettings(speculate=source, max_running=64, kv_blocks=2560)
    steps_on(Rig(Path(model), settings))


def steps_on(rig):
    from headrace.worker.tools.rig import Step

    limits = rig.forward.limits.drafts

    def step_ms(plan):
        return 1e3 * statistics.median(result.step_s for result in rig.repeat(plan, 25)[5:])

    for rows, context in [(1, 576), (1, 8224), (4, 576), (16, 576), (64, 576)]:
        plan = replace(rig.plan(Step(rows, context + 16)), starts=[context] * rows)
        cells = [f"plain {(plain := step_ms(plan)):.2f} ms"]
        for drafts in (n for n in limits.counts if limits.allow(rows, n)):
            ratio = step_ms(replace(plan, slacks=[0] * rows, drafts=drafts)) / plain
            cells.append(f"{drafts} drafts {ratio:.3f}x")
        print(f"{rows} x {context} tokens:", ", ".join(cells), flush=True)


class Load(NamedTuple):
    streams: int
    prompt: int
    output: int
    rounds: int = 5  # of each kind of batch


# Workloads A, C and E, and a busier one.
LOADS = [Load(1, 512, 128), Load(16, 256, 128), Load(1, 8192, 64), Load(64, 256, 128)]
# Just enough for those, since two servers share the card.
POOLS = {"max_model_len": 8448, "max_running": 64, "kv_blocks": 1792}
SMALL_LOADS = [Load(1, 29, 64, rounds=2), Load(2, 29, 64, rounds=1)]
SMALL_POOLS = {"max_model_len": 256, "max_running": 4, "kv_blocks": 32}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 30_016}
BRIEF = Load(1, 29, 32)  # behind so many tokens, the first forced draft is a right one
SENDERS = 4  # processes for each server; threads would send a burst too slowly, and never alike
COLUMNS = "Streams", "Prompt / output", "Plain step, ms", "Step", "Tokens a step", "Drafted"
COLUMNS += "Decoding", "Whole requests", "No draft right: at first", "later", "its decoding"
COLUMNS += "Drafts tried", "Spreads: plain, right, at first, later", "Back after, tokens"


def heads(*words):
    assert {*words} <= {"mtp", "dflash", "small"}, __doc__
    small, began = "small" in words, time.perf_counter()
    flags = {"random_weights": True} | (SMALL_POOLS if small else POOLS)
    for kind in [each for each in ("mtp", "dflash") if each in words] or ["mtp", "dflash"]:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            model, source, drafts = {"mtp": _with_mtp, "dflash": _with_dflash}[kind](folder, small)
            (script := Path(folder, "none.json")).write_text("[]")
            serve = partial(launch, model, str(script), **flags)
            pair = [stack.enter_context(serve(**own)) for own in ({}, {"speculate": source})]
            senders = [stack.enter_context(Senders(Connection(it.target), SENDERS)) for it in pair]
            timers = [
                partial(_time_batch, *each, [0, 0]) for each in zip(pair, senders, strict=True)
            ]
            for server, timer, how in zip(pair, timers, ("without", "with"), strict=True):
                wait_until_ready(server)
                with Client(server.target) as client:
                    rows = client.load().max_running
                assert rows == flags["max_running"], f"the card has room for only {rows} states"
                timer(BRIEF)  # the forced worker makes its scripts
                print(f"{kind}, {how} the head:", _warm_up_of(server))
            print(f"{kind}, after {time.perf_counter() - began:.0f} s")
            print(*COLUMNS, sep=" | ", flush=True)
            for load in SMALL_LOADS if small else LOADS:
                _compare(*timers, load, drafts)
    print(f"done after {time.perf_counter() - began:.0f} s")


def _with_mtp(folder, small):
    from tests.bench import shapes

    fewer = SMALL | {"layers": 16, "head_dim": 64, "linear_num_key_heads": 1}
    fewer |= {"linear_num_value_heads": 2}
    return shapes.shape_folder(folder, "qwen3.5-4b", **fewer if small else {}), "mtp", 3


def _with_dflash(folder, small):
    from tests.bench import shapes
    from tests.checkpoints import byte_tokenizer

    family, sizes, options = shapes.SHAPES["qwen3-4b"]
    fields = dict(zip(shapes.SIZES, sizes, strict=True)) | options | (SMALL if small else {})
    fields |= {"num_hidden_layers": 4} if small else {}
    fields |= {"model_type": family, "head_dim": 128, "rope_theta": 1e6, "dtype": "bfloat16"}
    taps = [0, 2] if small else [1, 9, 17, 25, 33]
    of_head = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": len(taps)}
    of_head |= {"block_size": 16, "dflash_config": {"target_layer_ids": taps, "mask_token_id": 9}}
    model, head = Path(folder, "model"), Path(folder, "head")
    for each, own in (model, {"architectures": ["Qwen3ForCausalLM"]}), (head, of_head):
        byte_tokenizer(vocab_size=fields["vocab_size"]).save_pretrained(each)
        (each / "config.json").write_text(json.dumps(fields | own))
    return model, head, 7


def _warm_up_of(server):
    return next(line["message"] for line in server.logs() if line["message"].startswith("warm af"))


class Timed(NamedTuple):
    """A batch of whole answers."""

    seconds: float
    token_s: float  # of one stream, while all decode
    tokens_a_step: float
    drafted: float
    accepted: float


def _median(rounds):
    return Timed(*map(statistics.median, zip(*rounds, strict=True)))


def _compare(time_plain, time_drafting, load, drafts):
    """The servers take turns, so that a card that warms up slows both alike."""
    for timer in time_plain, time_drafting:  # prompts of a new size load kernels and take memory
        timer(load._replace(output=16), never_right=True)
    plains, rights, firsts, waits = [], [], [], []
    for _ in range(load.rounds):
        waits.append(_wake_the_head(time_drafting))
        rights.append(time_drafting(load))
        plains.append(time_plain(load))
        # This batch finds a head that has just been right, and so tries it for longer.
        firsts.append(time_drafting(load, never_right=True))
    laters = [time_drafting(load, never_right=True)]
    while len(laters) < load.rounds:
        plains.append(time_plain(load))
        laters.append(time_drafting(load, never_right=True))
    assert not any(each.accepted for each in firsts + laters)

    kinds = plains, rights, firsts, laters
    plain, right, first, later = map(_median, kinds)
    drafted = (right.drafted / drafts + right.accepted) / load.streams / (load.output - 1)
    cells = [f"{1e3 * plain.token_s:.2f}", "", "", f"{drafted:.0%}"]
    if drafted > 0.9:  # A step's cost can be told only if nearly all steps had drafts.
        step_s = statistics.median(each.token_s * each.tokens_a_step for each in rights)
        cells[1:3] = f"{step_s / plain.token_s:.3f}", f"{right.tokens_a_step:.2f}"
    ratios = [plain.token_s / right.token_s]
    ratios += [plain.seconds / each.seconds for each in (right, first, later)]
    cells += [f"{each:.3f}" for each in [*ratios, plain.token_s / later.token_s]]
    cells += [", ".join(f"{each.drafted / load.streams:.0f}" for each in [first, *laters])]
    seconds = [[each.seconds for each in rounds] for rounds in kinds]
    cells += [", ".join(f"{max(each) / min(each) - 1:.1%}" for each in seconds), max(waits)]
    print(load.streams, f"{load.prompt} / {load.output}", *cells, sep=" | ", flush=True)


def _wake_the_head(time_drafting):
    """Wrong drafts have put it to rest. Returns the tokens that pass before its next try."""
    waited = 0
    while not time_drafting(BRIEF).accepted:
        waited += BRIEF.output
        assert waited < 2000, "the head has not come back"
    return waited


def _time_batch(server, senders, counted, load, never_right=False):
    """`counted` keeps the server's totals of drafts and of accepted ones between calls."""
    from tests.bench.forced_worker import NEVER_RIGHT, RANDOM_IDS, STEPS

    def lane():
        prompt = [NEVER_RIGHT + (not never_right)]
        prompt += random.choices(range(RANDOM_IDS), k=load.prompt - 1)
        request = build_request(prompt, max_tokens=load.output, ignore_eos=True, temperature=0)
        return Lane(0, [[request.SerializeToString()]])

    traces = senders.run([lane() for _ in range(load.streams)], min(load.streams, SENDERS))
    assert all(each.output_tokens == load.output for each in traces), traces
    seconds = max(each.ended_at for each in traces) - min(each.sent_at for each in traces)
    # No prompt is read behind this stream's. Its last step is cut short, so it does not count.
    last = max(traces, key=lambda each: each.responses_at[0])
    steps = len(last.token_counts) - 2
    steps = steps - steps % len(STEPS) or steps  # whole cycles of the forced drafts
    tokens = sum(last.token_counts[-1 - steps : -1])
    token_s = (last.responses_at[-2] - last.responses_at[-2 - steps]) / tokens

    before, counted[:] = [*counted], eventually(partial(_drafts_if_idle, server))
    return Timed(seconds, token_s, tokens / steps, *map(operator.sub, counted, before))


def _drafts_if_idle(server):
    """From one scrape, since several after each batch would add up to seconds."""
    families = text_string_to_metric_families(server.get("/metrics")[1])
    values = {each.name: each.value for family in families for each in family.samples}
    totals = [values[f"headrace_spec_decode_num_{n}_tokens_total"] for n in ("draft", "accepted")]
    return None if values["headrace_num_requests_running"] else totals


if __name__ == "__main__":
    commands = {"record": record, "replay": replay, "steps": steps, "heads": heads}
    commands[sys.argv[1]](*sys.argv[2:])
