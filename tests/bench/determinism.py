"""What `--deterministic` gives and what it costs, on a GPU if there is one.

python -m tests.bench.determinism answers [--tokens N]   # SmolLM2's, at 1, 8 and 64 streams
python -m tests.bench.determinism speed MODEL            # such as Qwen3-4B's shape

`answers` fails unless, with the flag, every answer and every score has the same bits.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from headrace.cli import main as headrace
from headrace.client import Client
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served

TASKS = [
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three facts about {}.",
    "What do people often get wrong about {}, and why?",
    "Tell a story in which {} saves the day.",
    "Write a question about {} for a school test, and answer it.",
    "Describe {} in one sentence.",
    "How will we think of {} in a hundred years? Give your reasons.",
]
TOPICS = ["the moon", "bread", "a water mill", "chess", "the rain", "gravity", "a violin", "ants"]
PROMPTS = [task.format(topic) for task, topic in product(TASKS, TOPICS)]
WORKLOADS = [
    "--workload ACE",
    "--prompt-tokens 512 --output-tokens 128 --streams 128 --temperature 1",
]


def count_equal_answers(client, tokens):
    """Prints its counts, and returns whether all are full. Every other request is sampled."""
    prompts = [client.tokenize([{"role": "user", "content": each}]) for each in PROMPTS]

    def answers(streams):
        def answer(index):
            options = {"temperature": index % 2, "seed": index, "logprobs": 5, "ignore_eos": True}
            salt = f"{streams} streams"  # so that each round computes its own prompts
            return client.generate(prompts[index], max_tokens=tokens, cache_salt=salt, **options)

        with ThreadPoolExecutor(streams) as pool:
            return [*pool.map(answer, range(len(prompts)))]

    alone, counts = answers(1), []
    for streams in (8, 64):
        pairs = zip(answers(streams), alone, strict=True)
        same_tokens = [(ours, own) for ours, own in pairs if ours.token_ids == own.token_ids]
        counts.append(sum(ours.logprobs == own.logprobs for ours, own in same_tokens))
        print(f"  {streams} streams: {len(same_tokens)} have the same tokens as alone,", end=" ")
        print(f"and {counts[-1]} also the same logprobs", flush=True)
    with ThreadPoolExecutor(8) as pool:
        scores = pool.map(client.score, prompts, ([*each.token_ids] for each in alone))
        pairs = zip(scores, alone, strict=True)
        counts.append(sum(s.logprobs == [each.logprob for each in a.logprobs] for s, a in pairs))
    print(f"  Score gives {counts[-1]} answers the logprobs with which they were made", flush=True)
    return min(counts) == len(prompts)


def compare_answers(tokens):
    for deterministic in (False, True):
        print(f"{_title(deterministic)}, of {len(PROMPTS)} answers of {tokens} tokens", flush=True)
        flags = {"max_running": 64, "kv_blocks": 1024, "deterministic": deterministic}
        with (
            Served(real_checkpoint(), device="auto", **flags) as server,
            Client(server.target) as client,
        ):
            all_equal = count_equal_answers(client, tokens)
    sys.exit(0 if all_equal else "with --deterministic, some differ")


def compare_speeds(model):
    for deterministic in (False, True):
        print(_title(deterministic), flush=True)
        with Served(model, device="auto", deterministic=deterministic) as server:
            for workload in WORKLOADS:
                if status := headrace(["bench", *workload.split(), "--target", server.target]):
                    sys.exit(status)


def _title(deterministic):
    return f"{'With' if deterministic else 'Without'} --deterministic"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("answers").add_argument("--tokens", type=int, default=128)
    commands.add_parser("speed").add_argument("model")
    args = parser.parse_args()
    if args.command == "answers":
        compare_answers(args.tokens)
    else:
        compare_speeds(args.model)


if __name__ == "__main__":
    main()
