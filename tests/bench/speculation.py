"""What speculation gains on real answers, and what it costs where it gains nothing.

python -m tests.bench.speculation record FILE          # SmolLM2's answers; needs no GPU
python -m tests.bench.speculation replay MODEL FILE    # MODEL, forced to give those answers
python -m tests.bench.speculation steps MODEL SOURCE   # a step's cost; SOURCE is as in --speculate
python -m tests.bench.speculation heads [mtp] [dflash] [small]

`heads` serves Qwen3.5-4B's shape with MTP and Qwen3-4B's with DFlash, with random weights and
forced acceptance, and compares each with a server that has no head. All start at once and then take
turns, so each pair needs about 35 GB of a card. `small` only shows that it runs.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from headrace.cli import main as headrace
from headrace.client import Client
from headrace.wire.settings import EngineSettings
from tests.bench import shapes
from tests.checkpoints import byte_tokenizer, real_checkpoint
from tests.e2e.serving import Served, eventually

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
    more: int  # further tokens, whose time is that of decoding alone; 0 leaves that out
    rounds: int


# Workloads A, C and E, and a busier one. The forced drafts repeat every 29 tokens.
LOADS = [Load(1, 512, 128, 116, 3), Load(16, 256, 128, 116, 3), Load(1, 8192, 64, 116, 2)]
LOADS += [Load(64, 256, 128, 0, 2)]
# Just enough for those. No prompt comes twice, and a cache of states would take 8 GB.
POOLS = {"max_model_len": 8448, "max_running": 64, "kv_blocks": 1792, "prefix_cache": False}
SMALL_LOADS = [Load(1, 20, 29, 29, 2), Load(2, 20, 29, 0, 1)]
SMALL_POOLS = POOLS | {"max_model_len": 256, "max_running": 4, "kv_blocks": 32}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 30_016}
COLUMNS = "Streams", "Prompt / output", "Plain step, ms", "Step", "Tokens a step", "Drafted"
COLUMNS += "Decoding", "Whole requests", "No draft right: at first", "then", "Largest spread"


def heads(*words):
    assert {*words} <= {"mtp", "dflash", "small"}, __doc__
    small, began, pairs = "small" in words, time.perf_counter(), []
    flags = {"random_weights": True} | (SMALL_POOLS if small else POOLS)
    with ExitStack() as stack:
        for kind in [each for each in ("mtp", "dflash") if each in words] or ["mtp", "dflash"]:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            model, source, drafts = {"mtp": _with_mtp, "dflash": _with_dflash}[kind](folder, small)
            (script := Path(folder, "none.json")).write_text("[]")
            serve = partial(launch, model, str(script), **flags)
            pair = [stack.enter_context(serve(**own)) for own in ({}, {"speculate": source})]
            pairs.append((kind, drafts, *pair))
        for kind, _, *servers in pairs:
            for server, how in zip(servers, ("without", "with"), strict=True):
                wait_until_ready(server)
                _time_batch(server, Load(2, 20, 8, 0, 1))  # the forced worker makes its scripts
                print(f"{kind}, {how} the head:", _warm_up_of(server))
        for kind, drafts, plain, drafting in pairs:
            print(f"{kind}, after {time.perf_counter() - began:.0f} s")
            print(*COLUMNS, sep=" | ", flush=True)
            for load in SMALL_LOADS if small else LOADS:
                _compare(plain, drafting, load, drafts)
        print(f"done after {time.perf_counter() - began:.0f} s")


def _with_mtp(folder, small):
    fewer = SMALL | {"layers": 16, "head_dim": 64, "linear_num_key_heads": 1}
    fewer |= {"linear_num_value_heads": 2}
    return shapes.shape_folder(folder, "qwen3.5-4b", **fewer if small else {}), "mtp", 3


def _with_dflash(folder, small):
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
    rounds: list  # of seconds, for a batch of whole answers
    drafted: float  # in a round
    accepted: float

    @property
    def seconds(self):
        return statistics.median(self.rounds)


def _compare(plain, drafting, load, drafts):
    """All but the plain step are ratios to the server without a head, or counts."""
    timed = [_time_batch(server, load) for server in (plain, drafting)]
    cells, (without, forced) = [""] * 5, timed
    if load.more:
        longer = load._replace(output=load.output + load.more)
        timed += [_time_batch(server, longer) for server in (plain, drafting)]
        cells = _decoding(*timed, load, drafts)
    # The first batch finds a head that has just been right, and so tries it for longer.
    wrong = _time_batch(drafting, load._replace(rounds=1 + load.rounds), never_right=True)
    assert not wrong.accepted
    timed.append(later := wrong._replace(rounds=wrong.rounds[1:]))
    cells += [
        f"{without.seconds / s:.3f}" for s in (forced.seconds, wrong.rounds[0], later.seconds)
    ]
    cells += [f"{max(max(each.rounds) / min(each.rounds) for each in timed) - 1:.1%}"]
    print(load.streams, f"{load.prompt} / {load.output}", *cells, sep=" | ", flush=True)


def _decoding(plain, forced, plain_longer, longer, load, drafts):
    """By what the further tokens add, for each of them."""
    plain_s = (plain_longer.seconds - plain.seconds) / load.more
    speed = plain_s * load.more / (longer.seconds - forced.seconds)
    steps = (longer.drafted - forced.drafted) / drafts / load.streams / load.more
    accepted = (longer.accepted - forced.accepted) / load.streams / load.more
    tokens, cells = 1 / (1 - accepted), ["", ""]
    if steps + accepted > 0.95:  # A step's cost can be told only if nearly all steps had drafts.
        cells = [f"{tokens / speed:.3f}", f"{tokens:.2f}"]
    return [f"{1e3 * plain_s:.2f}", *cells, f"{steps + accepted:.0%}", f"{speed:.3f}"]


def _time_batch(server, load, never_right=False):
    from tests.bench.forced_worker import NEVER_RIGHT, RANDOM_IDS

    def counted():
        server.wait_until_idle()
        return [server.metric(f"spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")]

    before, seconds, first = counted(), [], NEVER_RIGHT + (not never_right)
    with Client(server.target) as client, ThreadPoolExecutor(load.streams) as pool:
        [*pool.map(client.tokenize, ["a"] * load.streams)]  # connecting is not timed
        generate = partial(client.generate, max_tokens=load.output, ignore_eos=True, temperature=0)
        for _ in range(load.rounds):
            prompts = [
                [first, *random.choices(range(RANDOM_IDS), k=load.prompt - 1)]
                for _ in range(load.streams)
            ]
            began = time.perf_counter()
            answers = [*pool.map(generate, prompts)]
            seconds.append(time.perf_counter() - began)
            assert all(len(each.token_ids) == load.output for each in answers)
    return Timed(seconds, *((b - a) / load.rounds for a, b in zip(before, counted(), strict=True)))


if __name__ == "__main__":
    commands = {"record": record, "replay": replay, "steps": steps, "heads": heads}
    commands[sys.argv[1]](*sys.argv[2:])
