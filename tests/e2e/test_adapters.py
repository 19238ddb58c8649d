"""Adapters as callers see them, on one real server."""

import json
import os
import shutil
import urllib.request

import pytest
import torch

from headrace.cli import main
from headrace.client import AdminClient, Client, HeadraceError
from headrace.server.requests.adapter_slots import AdapterSlots
from headrace.wire.adapters import count_slots, first_adapters
from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from tests.adapters import peft_adapter
from tests.checkpoints import as_embedder, real_checkpoint
from tests.e2e.serving import Served, _direct_http, eventually
from tests.worker.engine import reference_logits, reference_model

PROMPT = [*range(10, 50)]  # over two blocks, so that it is found in the cache
GREEDY = {"ignore_eos": True, "temperature": 0, "logprobs": 0}
ODD = 'org/søt "one" {v=1}'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def models(tiny_folder, home):
    own = [peft_adapter(tiny_folder, home / name, seed) for seed, name in enumerate("ab")]
    return {"base": reference_model(tiny_folder), "a": own[0], "b": own[1]}


@pytest.fixture(scope="module")
def server(tiny_folder, home, models):
    flags = {"served_model_name": "base", "admin": True, "http_port": 0, "max_loras": 3}
    folder = as_embedder(shutil.copytree(tiny_folder, home / "base"))
    shutil.copy(tiny_folder / "model.safetensors", folder)  # with its head again
    with Served(folder, env={"HEADRACE_LORA": f"a={home}/a, b={home}/b"}, **flags) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.target, retries=0) as client:
        yield client


@pytest.fixture
def admin(server):
    with AdminClient(server.target) as admin:
        yield admin


def expected(model, tokens, prompt=PROMPT):
    logprobs = reference_logits(model, prompt, [*tokens]).log_softmax(-1)
    return pytest.approx(logprobs[range(len(tokens)), [*tokens]].tolist(), abs=2e-4)


def assert_from(model, *responses, prompt=PROMPT):
    tokens = [token for each in responses for token in each.token_ids]
    logprobs = [at.logprob for each in responses for at in each.logprobs]
    assert logprobs == expected(model, tokens, prompt)


def refusal(call, *arguments, **options):
    with pytest.raises(HeadraceError) as caught:
        call(*arguments, **options)
    return f"{caught.value.code.name}: {caught.value.details}"


def test_model_chooses_one_in_every_call(server, client, models):
    for name, model in models.items():
        assert_from(model, client.generate(PROMPT, max_tokens=4, model=name, **GREEDY))
        assert [*client.score(PROMPT, [7, 8], model=name).logprobs] == expected(model, [7, 8])
        state = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1][0, -1]
        _, body = server.post("/v1/embeddings", {"model": name, "input": PROMPT})
        vector = torch.tensor((body := json.loads(body))["data"][0]["embedding"])
        assert body["model"] == name and torch.cosine_similarity(vector, state, 0) > 0.99999
        ask = {"model": name, "prompt": PROMPT, "max_tokens": 3, "return_token_ids": True}
        (choice,) = (body := json.loads(server.post("/v1/completions", ask | GREEDY)[1]))["choices"]
        assert body["model"] == name
        assert choice["logprobs"]["token_logprobs"] == expected(model, choice["token_ids"])
    assert refusal(client.generate, PROMPT, model="c").startswith("NOT_FOUND")


def test_the_commands(server, client, tmp_path, capsys):
    text = client.generate("hello", max_tokens=9, temperature=0, model="b").text
    assert text != client.generate("hello", max_tokens=9, temperature=0).text
    flags = f"--target {server.target} --raw --max-tokens 9 --temperature 0 --model b"
    assert main(f"generate hello {flags}".split()) == 0
    assert capsys.readouterr().out == f"{text}\n"
    body = {"model": "b", "prompt": "hello", "max_tokens": 9, "temperature": 0}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    assert main(f"batch {tmp_path}/in {tmp_path}/out --target {server.target}".split()) == 0
    body = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert (body["model"], body["choices"][0]["text"]) == ("b", text)


def test_a_name_is_users_text(server, client, admin, home):
    admin.load_adapter(ODD, home / "a")
    client.generate(PROMPT, max_tokens=1, model=ODD)
    with _direct_http.open(urllib.request.Request(f"{server.url}/v1/models")) as listed:
        assert [each["id"] for each in json.load(listed)["data"]] == ["base", "a", "b", ODD]
    assert client.model_info().adapters == ["a", "b", ODD]
    assert "org/" not in server.get("/metrics")[1]
    admin.unload_adapter(ODD)
    assert refusal(admin.unload_adapter, ODD).startswith("NOT_FOUND")
    for name in ("", "base", "two\nlines", "x" * 257):
        assert refusal(admin.load_adapter, name, home / "a").startswith("INVALID_ARGUMENT")


def test_an_answer_keeps_its_adapter_while_the_name_changes(server, client, admin, home, models):
    def ask():
        return client.generate(PROMPT, max_tokens=4, model="a", **GREEDY)

    ask()
    assert ask().usage.cached_tokens
    stream = client.stream(PROMPT, max_tokens=2000, model="a", **GREEDY)
    responses = [next(stream)]
    admin.pause("keep")
    assert refusal(admin.load_adapter, "a", home).startswith(f"INVALID_ARGUMENT: {home} has no")
    admin.load_adapter("a", home / "b")
    assert "RESOURCE_EXHAUSTED" in refusal(admin.load_adapter, "c", home / "a")
    admin.unload_adapter("b")
    admin.load_adapter("c", home / "a")
    before = server.metric("generation_tokens_total")
    admin.resume()
    assert_from(models["b"], replaced := ask())
    assert not replaced.usage.cached_tokens
    admin.unload_adapter("a")
    assert refusal(ask).startswith("NOT_FOUND")
    while sum(len(each.token_ids) for each in responses) < min(before, 1900):
        responses.append(next(stream))
    stream.close()
    assert_from(models["a"], *responses)
    eventually(lambda: not client.load().running)
    for name in "ab":  # both of the slots that were left are free again
        admin.load_adapter(name, home / name)
    admin.unload_adapter("c")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora": ("/tmp",)}, "NAME=PATH"),
        ({"lora": ("a=.", "a=.")}, "twice"),
        ({"lora": ("a=org/on-the-hub",)}, "not a folder"),
        ({"lora": ("a=.", "b=."), "max_loras": 1}, "above --max-loras 1"),
        ({"lora": ("base=.",)}, "the base model's name"),
    ],
)
def test_bad_flags(settings, cause):
    settings = EngineSettings(**settings)
    with pytest.raises(StartupError, match=cause):
        AdapterSlots("base", count_slots(settings), first_adapters(settings))


@pytest.mark.skipif(not os.environ.get("HEADRACE_TEST_LARGE"), reason="it takes long")
def test_real_weights_with_an_update_and_sleep(tmp_path):
    folder = real_checkpoint()
    model = peft_adapter(folder, tmp_path, r=16, lora_alpha=8)
    flags = {"lora": f"a={tmp_path}", "admin": True, "kv_blocks": 32}
    with (
        Served(folder, **flags) as server,
        Client(server.target) as client,
        AdminClient(server.target) as admin,
    ):
        prompt = client.tokenize("The old mill stood by the river, and its wheel")
        admin.update_weights(folder)
        admin.sleep()
        admin.load_adapter("b", tmp_path)
        admin.wake()
        admin.resume()
        for name in "ab":
            answer = client.generate(prompt, max_tokens=16, model=name, **GREEDY)
            assert_from(model, answer, prompt=prompt)
        unadapted = [*client.score(prompt, answer.token_ids).logprobs]
        assert unadapted != expected(model, answer.token_ids, prompt)
