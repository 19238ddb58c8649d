"""A program written against the first release: old_program.py TARGET PROMPT. It prints JSON."""

import asyncio
import json
import sys

from headrace import client as package
from headrace.client import AsyncClient, Client, HeadraceError
from headrace.v1 import inference_pb2 as pb

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
CHAT = [{"role": "user", "content": "hi"}]


async def call_async(target, prompt):
    async with AsyncClient(target) as client:
        return [id async for each in client.stream(prompt, **GREEDY) for id in each.token_ids]


def main(target, prompt):
    with Client(target, retries=1, token="unchecked", metadata={"tenant": "a"}) as client:
        ids, info = client.tokenize(prompt, add_special_tokens=False), client.model_info()
        answer = client.generate(ids, logprobs=2, **GREEDY)
        sampled = client.generate(
            CHAT,
            temperature=0.7,
            top_k=5,
            top_p=0.9,
            min_p=0.01,
            seed=1,
            repetition_penalty=1.1,
            presence_penalty=0.1,
            frequency_penalty=0.1,
            max_tokens=3,
            min_tokens=3,
            stop=["never said"],
            stop_token_ids=[0],
            priority=1,
            cache_salt="a",
            request_id="r1",
            model="tiny",
            template_variables={"a": 1},
            add_generation_prompt=True,
        )
        try:
            client.generate(prompt, top_p=2)
        except HeadraceError as error:
            refusal = error.code.name
        return {
            "imported": [package.__file__, pb.__file__],
            "model": [info.model, info.vocab_size, info.max_sequence_len],
            "draining": client.load().draining,
            "prompt": client.detokenize(ids),
            "chat": client.detokenize(client.tokenize(CHAT), skip_special_tokens=False),
            "generated": list(answer.token_ids),
            "streamed": [id for each in client.stream(prompt, **GREEDY) for id in each.token_ids],
            "streamed_async": asyncio.run(call_async(target, prompt)),
            "ending": [pb.FinishReason.Name(answer.finish_reason), len(answer.logprobs)],
            "sampled_tokens": sampled.usage.output_tokens,
            "refusal": refusal,
        }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
