"""Scores and embeddings as callers see them, against transformers."""

import asyncio
import json

import grpc
import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from headrace.client import AsyncClient, Client, HeadraceError
from tests.checkpoints import as_embedder, real_checkpoint, tiny_checkpoint
from tests.e2e.batches import Files
from tests.e2e.serving import Served
from tests.worker.engine import reference_model

CONTEXT = "The old mill stood by the river for a hundred years, and all that time. " * 2
CONTEXT += "The capital of France"
TEXTS = ["The mill", "A headrace brings the water to the wheel. " * 2, "é"]
INVALID, UNFIT = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION


@pytest.fixture(scope="module")
def smol(real):
    with Client(real.target) as client:
        yield client


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = as_embedder(tiny_checkpoint(tmp_path_factory.mktemp("embedder")))
    limits = {"max_running": 2, "max_waiting": 2, "max_model_len": 128, "max_batch_tokens": 32}
    with Served(folder, http_port=0, **limits) as server, Client(server.target) as client:
        yield folder, server, client


def refusal(call, *args, **options):
    with pytest.raises(HeadraceError) as raised:
        call(*args, **options)
    return raised.value.code, raised.value.details


def test_scores_and_echoes_are_transformers(real, smol):
    context, rest = smol.tokenize(CONTEXT), smol.tokenize(" is Paris, my turnip")
    logits = reference_model(real_checkpoint())(torch.tensor([context + rest])).logits[0]
    expected = logits[len(context) - 1 : -1].log_softmax(dim=1)
    own, (tops, top_ids) = expected[range(len(rest)), rest].tolist(), expected.max(dim=1)
    greedy = [one == other for one, other in zip(rest, top_ids.tolist(), strict=True)]
    assert any(greedy) and not all(greedy)

    generated = real.metric("generation_tokens_total")
    first, again = smol.score(CONTEXT, " is Paris, my turnip"), smol.score(context, rest)
    for each in (first, again):
        assert (each.token_ids, each.is_greedy) == (rest, greedy)
        assert each.top_token_ids == top_ids.tolist()
        assert [*each.logprobs, *each.top_logprobs] == pytest.approx(own + tops.tolist(), abs=1e-3)
        assert (each.usage.prompt_tokens, each.usage.output_tokens) == (len(context + rest), 0)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 32)
    assert real.metric("generation_tokens_total") == generated

    ask = {"prompt": context + rest, "echo": True, "logprobs": 1, "max_tokens": 0}
    echoed = json.loads(real.post("/v1/completions", ask)[1])["choices"][0]["logprobs"]
    best = [max(each.values()) for each in echoed["top_logprobs"][len(context) :]]
    assert best == pytest.approx(tops.tolist(), abs=1e-3)
    assert [*map(float.__eq__, echoed["token_logprobs"][len(context) :], best)] == greedy


def test_a_chats_greedy_answer_scores_as_it_was_made(real, smol):
    chat = [{"role": "user", "content": "Say hi."}]
    answer = smol.generate(chat, temperature=0, max_tokens=3, logprobs=0)

    async def score():
        async with AsyncClient(real.target) as client:
            return await client.score(chat, answer.token_ids)

    scored = asyncio.run(score())
    assert scored.logprobs == pytest.approx([each.logprob for each in answer.logprobs], abs=1e-3)
    assert all(scored.is_greedy)


@pytest.mark.parametrize(
    ("context", "continuation", "cause"),
    [
        ("", "a", "text is empty"),
        ("a", "", "continuation_text is empty"),
        ("a", [-1], "each id in continuation_ids"),
        ([5] * 1000, [5] * 25, "token_ids and continuation_ids has 1025 tokens"),
        ("a", "a b " * 20000, "more than 1024"),
    ],
    ids=range(5),
)
def test_a_bad_score_is_refused(smol, context, continuation, cause):
    code, details = refusal(smol.score, context, continuation)
    assert code == INVALID and cause in details


def test_embeddings_are_transformers_last_states(embedder):
    folder, server, client = embedder
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.encode(text) for text in TEXTS]
    with torch.no_grad():
        states = torch.stack([model(torch.tensor([each]))[0][0, -1] for each in ids])

    def check(vectors, dimensions=None):
        expected = torch.nn.functional.normalize(states[:, :dimensions])
        torch.testing.assert_close(torch.tensor(vectors), expected, rtol=0, atol=1e-5)

    async def embed():
        async with AsyncClient(server.target) as client:
            return await client.embed(ids, dimensions=8)

    response = client.embed(TEXTS)
    check([each.values for each in response.embeddings])
    assert response.usage.prompt_tokens == sum(map(len, ids))
    check([each.values for each in asyncio.run(embed()).embeddings], 8)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as http:
        # Unless it is told otherwise, this client asks for base64.
        for options in ({"input": TEXTS}, {"input": ids, "encoding_format": "float"}):
            answer = http.embeddings.create(model="", dimensions=20, **options)
            check([each.embedding for each in answer.data], 20)
            assert [each.index for each in answer.data] == [0, 1, 2]
            assert answer.usage.total_tokens == response.usage.prompt_tokens
        assert len(http.embeddings.create(model="", input="one").data[0].embedding) == 64
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input"),
        ({"input": []}, "inputs[0] is empty"),
        ({"input": ["a", ""]}, "inputs[1] is empty"),
        ({"input": ["a", "b" * 128]}, "inputs[1] has more than the 127 tokens"),
        ({"input": [[1], [320]]}, "each id in inputs[1]"),
        ({"input": ["a"] * 5}, "together hold 4"),
        ({"input": "a", "dimensions": 0}, "dimensions must be from 1 to 64"),
        ({"input": "a", "dimensions": 65}, "dimensions must be from 1 to 64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_embedding_request_is_refused(embedder, body, cause):
    status, text = embedder[1].post("/v1/embeddings", body)
    assert status == 400 and cause in text


def test_a_batch_of_embeddings_gets_the_bodies_that_http_gives(embedder, tmp_path, capsys):
    bodies = [{"input": TEXTS, "dimensions": 8}, {"input": [[1], [2, 3]]}]
    bodies += [{"input": ["a", "b" * 128]}, {"input": ["a"] * 5}, {"input": "a", "model": "ada"}]
    files = Files(tmp_path, (server := embedder[1]).target)
    files.check_against_http(server, [("/v1/embeddings", body) for body in bodies])
    assert "3 failed" in (said := capsys.readouterr().err) and "prompt tokens/s" in said


def test_each_model_refuses_what_it_lacks(smol, embedder):
    client = embedder[2]
    for code, details in (refusal(client.generate, "a"), refusal(client.score, "a", "b")):
        assert code == UNFIT and "no head" in details
    code, details = refusal(smol.embed, ["a"])
    assert code == UNFIT and "names no pooling" in details
    infos = [each.model_info() for each in (client, smol)]
    assert [(each.embedding_dimensions, each.embeds_only) for each in infos] == [(64, 1), (0, 0)]
