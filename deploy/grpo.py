"""Teaches a small model to answer briefly, with TRL's GRPO. See docs/training.md.

Headrace makes the rollouts, and takes the weights before each step.
"""

import argparse
import itertools
import statistics
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from headrace.client import AdminClient, Client

MAX_TOKENS = 12
VERBS = ["Name", "Pick", "Suggest", "Give me"]
THINGS = ["a fruit", "a colour", "an animal", "a city", "a sport", "a tree", "a river", "a drink"]


def chat(question):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def brevity(completion_ids, **_):
    return [1 - len(ids) / MAX_TOKENS for ids in completion_ids]


def rollouts_by(client, admin, same_gpu):
    def rollouts(prompts, trainer):
        step = str(trainer.state.global_step)
        admin.update_weights(trainer.model.named_parameters(), version=step, same_gpu=same_gpu)
        # TRL has already repeated each prompt. No filter may bend the policy's distribution.
        prompt_ids = [client.tokenize(prompt) for prompt in prompts]
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
        answers = []
        for answer in client.generate_many(
            prompt_ids, max_tokens=MAX_TOKENS, logprobs=0, **sampling
        ):
            if isinstance(answer, Exception):
                raise answer
            assert answer.weights_version == step
            answers.append(answer)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [list(answer.token_ids) for answer in answers],
            "logprobs": [[token.logprob for token in answer.logprobs] for answer in answers],
        }

    return rollouts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="127.0.0.1:50051")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--same-gpu", action="store_true", help="share the weights by CUDA IPC")
    flags = parser.parse_args()

    prompts = [chat(f"{verb} {thing}.") for verb, thing in itertools.product(VERBS, THINGS)]
    with (
        Client(flags.target) as client,
        AdminClient(flags.target) as admin,
        tempfile.TemporaryDirectory() as scratch,
    ):
        config = GRPOConfig(
            scratch,
            max_steps=flags.steps,
            learning_rate=2e-5,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=MAX_TOKENS,
            model_init_kwargs={"dtype": "float32"},
            bf16=torch.cuda.is_available(),
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = GRPOTrainer(
            flags.model,
            reward_funcs=brevity,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            rollout_func=rollouts_by(client, admin, flags.same_gpu),
        )
        trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    first, last = statistics.mean(rewards[:3]), statistics.mean(rewards[-3:])
    print(f"mean reward: {first:.2f} in the first three steps, {last:.2f} in the last three")


if __name__ == "__main__":
    main()
