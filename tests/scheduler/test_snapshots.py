"""Snapshots of recurrent states lie where chats and agents will use them."""

import random
from collections import deque
from itertools import takewhile
from operator import eq

import pytest

from headrace.scheduler.core import Scheduler
from headrace.wire.plan import CacheSpec, Result, Sampling
from tests.checkpoints import byte_tokenizer
from tests.packers import PACKERS
from tests.scheduler.driving import capacity, submit

TEMPLATE = PACKERS / "trl" / "chat_templates" / "qwen3_6.jinja"
MARKERS = ["think", "tool_call", "tool_response"]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = "<tool_call>\n<function=look>\n</function>\n</tool_call>"


class Served:
    """The real core, two plans ahead of a worker that draws each request's scripted answer."""

    def __init__(self, slots=24, block_size=16, **sizes):
        sizes = {
            "max_model_len": 1 << 15,
            "max_batch_tokens": 512,
            "block_size": block_size,
        } | sizes
        self.prompt_steps = 0
        states = CacheSpec(None, slots, 0, block_bytes=1)
        self.scheduler, self._ids = Scheduler(capacity(8000, states=states, **sizes)), 0

    def computed(self, *exchanges):
        """How many tokens of each prompt were run. An answer's last token stops it."""
        scripts, counts, rows, in_flight = {}, {}, {}, deque()
        for prompt, answer in exchanges:
            self._ids += 1
            sampling = Sampling(stop_ids=(answer[-1],), seed=self._ids)
            self.scheduler.add(submit(self._ids, prompt, 2000, sampling=sampling))
            scripts[self._ids], counts[self._ids] = (len(prompt), [*prompt, *answer, 0, 0]), 0
        while not self.scheduler.idle:
            while len(in_flight) < 2 and (plan := self.scheduler.plan()):
                rows |= {join.row: join.sampling.seed for join in plan.joins}
                self.prompt_steps += max(plan.counts) > 1
                drawn, runs = [], (plan.rows, plan.starts, plan.counts, plan.samples)
                for row, start, count, samples in zip(*runs, strict=True):
                    prompt_len, tokens = scripts[rows[row]]
                    counts[rows[row]] += max(0, min(count, prompt_len - start))
                    drawn += [tokens[start + count]] * samples
                in_flight.append(Result(drawn, [1] * len(drawn)))
            self.scheduler.commit(in_flight.popleft())
        return list(counts.values())


@pytest.fixture(scope="module")
def tokenizer():
    if not TEMPLATE.exists():
        pytest.skip("TRL's templates are not installed")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{slash}{name}>" for name in MARKERS for slash in ("", "/")])
    tokenizer.chat_template = TEMPLATE.read_text()
    return tokenizer


def words(draw, most):
    return "".join(draw.choices("abcdefgh", k=round(most ** draw.random())))


def tokens_in_common(one, other):
    return sum(takewhile(bool, map(eq, one, other)))


def render(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"enable_thinking": False}, {"preserve_thinking": True}, {"tools": TOOLS}],
    ids=["reasoning-dropped", "no-reasoning", "reasoning-kept", "tools"],
)
@pytest.mark.parametrize("block_size", [8, 16, 32])
def test_a_turn_computes_at_most_64_tokens_more_than_are_new(tokenizer, options, block_size):
    """The slots hold two snapshots of each turn: after tool calls, a user's turn goes far back."""
    for seed in range(3):
        draw, served, earlier = random.Random(seed), Served(block_size=block_size), [[]]
        messages = [{"role": "system", "content": words(draw, 2000)}]
        role = "user"
        for turn in range(10):
            messages.append({"role": role, "content": words(draw, 600)})
            prompt = render(tokenizer, messages, **options)
            reply = {"role": "assistant", "content": words(draw, 300)}
            text = reply["content"]
            if options.get("enable_thinking", True):
                reply["reasoning_content"] = words(draw, 400)
                text = f"{reply['reasoning_content']}\n</think>\n\n{text}"
            role = "tool" if "tools" in options and draw.random() < 0.7 else "user"
            if role == "tool":
                reply["tool_calls"], text = [{"name": "look"}], f"{text}\n\n{CALL}"
            answer = tokenizer.encode(f"{text}<|im_end|>")
            new = len(prompt) - max(tokens_in_common(prompt, each) for each in earlier)
            (computed,) = served.computed((prompt, answer))
            assert new <= computed <= new + 64, (seed, turn)
            earlier.append(prompt + answer[:-1])
            messages.append(reply)


@pytest.mark.parametrize("at_once", [1, 3, 30])
@pytest.mark.parametrize("system_tokens", [100, 1000, 5000])
def test_a_system_prompt_is_cached_from_the_third_request(tokenizer, system_tokens, at_once):
    """There are far fewer slots than requests, each of which leaves snapshots of its own."""
    draw, served = random.Random(0), Served(slots=7)
    system = {"role": "system", "content": "s" * system_tokens}
    questions = [{"role": "user", "content": f"{n} {words(draw, 600)}"} for n in range(30)]
    prompts = [render(tokenizer, [system, each]) for each in questions]
    exchanges = [(each, tokenizer.encode(words(draw, 200) + "<|im_end|>")) for each in prompts]
    computed = [
        count
        for first in range(0, 30, at_once)
        for count in served.computed(*exchanges[first : first + at_once])
    ]
    cached = [len(prompt) - count for prompt, count in zip(prompts, computed, strict=True)]
    assert min(cached[2:]) >= system_tokens, cached


@pytest.mark.parametrize(("options", "steps"), [({}, 1), ({"snapshot_spacing": None}, 2)])
def test_a_snapshot_costs_a_prompt_no_step_if_the_worker_takes_it_on_the_way(options, steps):
    served, prompt = Served(**options), [*range(500)]
    served.computed((prompt, [1]))
    assert served.prompt_steps == steps
    assert served.computed(([*prompt[:497], 7, 7, 7], [1])) == [20]


@pytest.mark.parametrize(("slots", "cached"), [(24, 3072), (5, 0)])
def test_the_second_prompt_with_a_long_prefix_starts_from_a_waypoint(slots, cached):
    """Unless slots are scarce."""
    served, prefix = Served(slots, max_batch_tokens=8192), [5] * 3500
    served.computed((prefix + [6] * 300, [1]))
    assert served.computed((prefix + [7] * 300, [1])) == [3800 - cached]
    assert served.computed((prefix + [8] * 300, [1])) == [3800 - 3488]
