import json
import math

import pytest

from headrace.client import Client

PROMPT = "My favourite colour is"
OPTIONS = {"max_tokens": 3, "temperature": 0.7, "top_k": 2, "seed": 1, "processed_logprobs": True}


def test_over_grpc_and_http(real):
    with Client(real.target) as client:
        answer, bare = (client.generate(PROMPT, logprobs=n, **OPTIONS) for n in (4, None))
    chosen = [each.logprob for each in answer.logprobs]
    for each in answer.logprobs:
        assert len(each.top_token_ids) == 2 and each.logprob in each.top_logprobs
        assert sum(map(math.exp, each.top_logprobs)) == pytest.approx(1)
    assert [each.logprob for each in bare.logprobs] == pytest.approx(chosen, abs=1e-3)

    _, body = real.post("/v1/completions", {"prompt": PROMPT, "logprobs": 0, **OPTIONS})
    spelled = json.loads(body)["choices"][0]["logprobs"]["token_logprobs"]
    assert spelled == pytest.approx(chosen, abs=1e-3)
    status, body = real.post("/v1/completions", {"prompt": PROMPT, **OPTIONS})
    assert status == 400 and json.loads(body)["error"]["param"] == "processed_logprobs"
