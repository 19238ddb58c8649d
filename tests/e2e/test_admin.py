"""AdminService as a trainer sees it. The tests share one server, and the last of them stops it."""

import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from headrace.client import AdminClient, Client, HeadraceError
from headrace.server.calls.security import check_admin_access
from headrace.server.settings import ServerSettings
from headrace.v1 import admin_pb2 as api
from headrace.v1.admin_pb2_grpc import AdminServiceStub
from headrace.wire.errors import StartupError
from tests.checkpoints import as_embedder, edit_tensors, tiny_checkpoint
from tests.e2e.serving import Served, eventually, failure

PROMPT = [*range(10, 50)]  # over two blocks, so that it is found in the cache
LONG = {"max_tokens": 250, "ignore_eos": True, "temperature": 0, "logprobs": 0}
AS_ADMIN = [("authorization", "Bearer root")]


@pytest.fixture(scope="module")
def shared(tiny_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("admin")
    other = tiny_checkpoint(home / "other", initializer_range=0.05)
    with_head = (other / "model.safetensors").read_bytes()
    (as_embedder(other) / "model.safetensors").write_bytes(with_head)
    (home / "users").write_text("user\n")
    (home / "admins").write_text("root\n")
    flags = {"token_file": home / "users", "admin_token_file": home / "admins", "http_port": 0}
    flags |= {"kv_blocks": 24, "kv_offload_gib": 0.01, "max_request_bytes": 1024}
    with (
        Served(other, admin=True, **flags) as server,
        Client(server.target, token="user", retries=0) as client,
        AdminClient(server.target, token="root") as admin,
        ThreadPoolExecutor(2) as pool,
    ):
        yield SimpleNamespace(
            server=server,
            client=client,
            admin=admin,
            stub=AdminServiceStub(server.channel()),
            later=pool.submit,
            old=other,
            new=tiny_folder,
        )


@pytest.fixture
def rig(shared):
    shared.admin.update_weights(shared.old, version="old", mode="abort")
    shared.admin.resume()
    return shared


def ask(client):
    return client.generate(PROMPT, max_tokens=8, ignore_eos=True, temperature=0, logprobs=0)


def logprobs(response):
    return [*zip(response.token_ids, (each.logprob for each in response.logprobs), strict=True)]


def refusal(call, *args, **options):
    with pytest.raises(HeadraceError) as raised:
        call(*args, **options)
    return str(raised.value)


def is_ready(server):
    health = health_pb2_grpc.HealthStub(server.channel()).Check(health_pb2.HealthCheckRequest())
    ready = health.status == health.SERVING
    assert (server.get("/readyz")[0] == 200, server.metric("ready")) == (ready, ready)
    assert server.get("/healthz")[0] == 200
    return ready


@contextmanager
def pausing_in_an_answer(rig, pause):
    """Yields a stream that was in the engine when `pause` began, and its first response."""
    worker, stream = rig.server.child("worker"), rig.client.stream(PROMPT, **LONG)
    first = next(stream)
    worker.suspend()
    try:
        pausing = rig.later(pause)
        time.sleep(0.2)
    finally:
        worker.resume()
    pausing.result()
    yield first, stream


def manifest_of(folder):
    tensors = load_file(folder / "model.safetensors")
    for name, each in tensors.items():
        entry = api.Tensor(name=name, dtype="F32", shape=each.shape)
        yield api.StreamWeightsRequest(tensors=[entry])


@pytest.mark.parametrize("form", ["folder", "parameters", "state dict", "wrapped"])
def test_logprobs_after_an_update_are_a_fresh_servers(rig, tiny, form):
    with Client(tiny.target) as fresh:
        expected = fresh.generate(
            PROMPT, max_tokens=8, ignore_eos=True, temperature=0, logprobs=0, cache_salt=form
        )
    assert not expected.weights_version
    ask(rig.client)
    before = ask(rig.client)
    assert (before.weights_version, before.usage.cached_tokens) == ("old", 32)
    assert logprobs(before) != logprobs(expected)

    model = AutoModelForCausalLM.from_pretrained(rig.new)
    forms = {"parameters": model.named_parameters(), "state dict": model.state_dict()}
    forms["wrapped"] = {  # by DistributedDataParallel, with each layer compiled
        "module." + re.sub(r"layers\.\d+\.", r"\g<0>_orig_mod.", name): each
        for name, each in model.named_parameters()
    }
    status = rig.admin.update_weights(forms.get(form, rig.new), version=form)
    assert (status.state, status.weights_version) == (api.SERVER_STATE_SERVING, form)
    after = ask(rig.client)
    assert (after.weights_version, after.usage.cached_tokens) == (form, 0)
    assert logprobs(after) == logprobs(expected)


def test_every_kind_of_response_names_its_weights(rig):
    version = rig.admin.update_weights(rig.new, version='step "7"').weights_version
    samples = rig.client.generate(PROMPT, max_tokens=2, n=2)
    responses = [samples, *samples.other_samples, *rig.client.stream(PROMPT, max_tokens=4)]
    responses += [rig.client.score(PROMPT, [1, 2]), rig.client.embed([PROMPT])]
    assert {each.weights_version for each in responses} == {version}
    body, headers = {"prompt": "a", "max_tokens": 2}, {"Authorization": "Bearer user"}
    whole = rig.server.post("/v1/completions", body, headers)[1]
    chunk = rig.server.post("/v1/completions", body | {"stream": True}, headers)[1].split("\n")[0]
    vectors = rig.server.post("/v1/embeddings", {"input": "a"}, headers)[1]
    bodies = whole, chunk[6:], vectors
    assert [json.loads(each)["weights_version"] for each in bodies] == [version] * 3
    assert rig.server.metric("weights_info", version=version) == 1
    updates = rig.server.metric("weight_updates_total", outcome="done")
    assert rig.admin.update_weights(rig.new).weights_version == f"{updates + 1:g}"


def test_weights_that_do_not_fit_are_refused_and_harm_nothing(rig, tmp_path):
    before, update = ask(rig.client), rig.admin.update_weights
    tensors, name = load_file(rig.new / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    assert name in refusal(update, tensors | {name: tensors[name][1:]})
    assert name in refusal(update, {key: each for key, each in tensors.items() if key != name})
    with pytest.raises(TypeError, match="named_parameters"):
        update(tensors.values())
    assert "twice" in refusal(update, [*tensors.items(), (name, tensors[name])])
    cut = shutil.copytree(rig.new, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 20_000)
    assert "damaged" in refusal(update, cut)
    assert refusal(update, tmp_path / "none").startswith("NOT_FOUND")
    assert "printable" in refusal(update, rig.new, version="a\nb")
    huge = api.Tensor(name="x", dtype="F32", shape=[1 << 22, 1 << 22])
    messages = iter([api.StreamWeightsRequest(tensors=[huge])])
    code, _ = failure(lambda: rig.stub.StreamWeights(messages, metadata=AS_ADMIN))
    assert code == "RESOURCE_EXHAUSTED"
    after = ask(rig.client)
    assert (after.weights_version, after.usage.cached_tokens) == ("old", 32)
    assert after.token_ids == before.token_ids


@pytest.mark.parametrize("cause", ["cancelled", "deadline", "short", "not finite"])
def test_an_update_that_breaks_off_stops_the_server_until_a_whole_one(rig, cause, tmp_path):
    before = logprobs(ask(rig.client))

    def break_a_stream():
        """One that ends before its manifest is checked changes nothing, and is tried again."""
        over = threading.Event()

        def start_of_it():
            yield from manifest_of(rig.new)
            yield api.StreamWeightsRequest(data=bytes(1000))
            if cause != "short":
                over.wait()

        deadline = 0.3 if cause == "deadline" else None
        call = rig.stub.StreamWeights.future(start_of_it(), deadline, AS_ADMIN)
        time.sleep(0.4)
        call.cancel()
        over.set()
        return rig.admin.reset_prefix_cache().state == api.SERVER_STATE_NEEDS_WEIGHTS

    if cause == "not finite":
        spoiled = shutil.copytree(rig.new, tmp_path / "spoiled")
        name = "model.layers.1.input_layernorm.weight"
        tensor = load_file(spoiled / "model.safetensors")[name]
        edit_tensors(spoiled, **{name: torch.full_like(tensor, torch.nan)})
        assert f"{name} is not finite" in refusal(rig.admin.update_weights, spoiled)
    else:
        eventually(break_a_stream)
    assert not is_ready(rig.server)
    assert rig.server.metric("server_state", state="needs_weights") == 1
    assert refusal(ask, rig.client).startswith("UNAVAILABLE: the server is paused: an update")
    assert refusal(rig.admin.resume).startswith("FAILED_PRECONDITION")

    assert rig.admin.update_weights(rig.old).state == api.SERVER_STATE_SERVING
    assert is_ready(rig.server)
    assert logprobs(ask(rig.client)) == before


def test_a_drain_finishes_running_requests_and_holds_new_ones(rig):
    with pausing_in_an_answer(rig, rig.admin.pause) as (first, stream):
        assert sum(len(each.token_ids) for each in (first, *stream)) == LONG["max_tokens"]
    assert is_ready(rig.server)
    waiting = rig.later(ask, rig.client)
    assert refusal(rig.client.generate, PROMPT, timeout_s=0.2).startswith("DEADLINE_EXCEEDED")
    eventually(lambda: rig.server.metric("num_requests_held") == rig.client.load().waiting == 1)
    assert rig.admin.update_weights(rig.new, version="new").state == api.SERVER_STATE_PAUSED
    assert not waiting.done()
    rig.admin.resume()
    assert (waiting.result().weights_version, waiting.result().stale_tokens) == ("new", 0)


def test_an_abort_ends_running_requests(rig):
    with pausing_in_an_answer(rig, lambda: rig.admin.pause("abort")) as (_, stream):
        assert refusal(list, stream) == "UNAVAILABLE: the request was aborted for a pause"
    rig.server.wait_until_idle()


def test_a_kept_request_goes_on_as_if_the_new_weights_had_read_it(rig):
    with pausing_in_an_answer(rig, lambda: rig.admin.pause("keep")) as (first, stream):
        assert "has kept requests" in refusal(rig.admin.pause, "drain")
        rig.admin.update_weights(rig.new, version="new")
        rig.admin.resume()
        responses = [first, *stream]
    made = [pair for each in responses for pair in logprobs(each)]
    old = sum(
        len(each.token_ids) if each.weights_version == "old" else each.stale_tokens
        for each in responses
    )
    assert 0 < old < len(made) == LONG["max_tokens"]
    ids, values = zip(*made, strict=True)
    scored = rig.client.score(PROMPT, ids, cache_salt="apart").logprobs
    assert scored[old:] == pytest.approx(values[old:], abs=1e-4)
    assert scored[old - 1] != pytest.approx(values[old - 1], abs=1e-2)
    assert rig.server.metric("num_preemptions_total") == 0


def test_the_vectors_of_one_call_never_mix_weights(rig):
    worker, inputs = rig.server.child("worker"), [[id] * 200 for id in range(4)]  # one fits at once
    worker.suspend()
    try:
        embedding = rig.later(refusal, rig.client.embed, inputs)
        eventually(lambda: rig.client.load().waiting)
        keep = api.PauseRequest(mode=api.PAUSE_MODE_KEEP)
        pausing = rig.stub.Pause.future(keep, metadata=AS_ADMIN)
        for _ in range(3):  # On the same connection, so the pause has begun by then.
            rig.stub.GetStatus(api.GetStatusRequest(), metadata=AS_ADMIN)
    finally:
        worker.resume()
    pausing.result()
    rig.admin.update_weights(rig.new, version="new")
    rig.admin.resume()
    assert embedding.result().startswith("UNAVAILABLE: the weights changed between the inputs")


def test_a_reset_forgets_the_devices_cache_and_the_hosts(rig):
    for salt in range(14):
        rig.client.generate(PROMPT, max_tokens=1, cache_salt=str(salt))
    assert rig.server.metric("host_cache_usage_perc") > 0
    rig.admin.reset_prefix_cache()
    for salt in ("0", "13"):
        assert not rig.client.generate(PROMPT, max_tokens=1, cache_salt=salt).usage.cached_tokens


def test_sleep_keeps_the_weights_or_needs_new_ones(rig):
    before = logprobs(ask(rig.client))
    assert rig.admin.sleep().state == api.SERVER_STATE_ASLEEP
    assert not is_ready(rig.server)
    assert refusal(ask, rig.client) == "UNAVAILABLE: the server is asleep"
    assert "Wake" in refusal(rig.admin.resume)
    assert rig.admin.wake().state == api.SERVER_STATE_SERVING
    assert logprobs(ask(rig.client)) == before

    assert rig.admin.sleep(keep_weights=False).state == api.SERVER_STATE_ASLEEP
    assert rig.admin.wake().state == api.SERVER_STATE_NEEDS_WEIGHTS
    rig.admin.sleep(keep_weights=False)
    assert rig.admin.update_weights(rig.old).state == api.SERVER_STATE_ASLEEP
    rig.admin.wake()
    assert logprobs(ask(rig.client)) == before


def test_calls_that_come_together_run_one_at_a_time(rig):
    expected = {"old": logprobs(ask(rig.client))}
    rig.admin.update_weights(rig.new)
    expected["new"] = logprobs(ask(rig.client))
    weights = {name: load_file(getattr(rig, name) / "model.safetensors") for name in expected}
    calls = [rig.later(rig.admin.update_weights, weights[name], version=name) for name in weights]
    assert [each.result().weights_version for each in calls] == [*weights]
    after = ask(rig.client)
    assert logprobs(after) == expected[after.weights_version]


def test_adapters_need_slots(rig):
    assert "--max-loras" in refusal(rig.admin.load_adapter, "new", rig.new)
    assert refusal(rig.admin.unload_adapter, "new").startswith("NOT_FOUND")


def test_each_service_takes_only_its_own_tokens(rig, tiny):
    for token in ("user", None):
        with AdminClient(rig.server.target, token=token) as outsider:
            assert refusal(outsider.pause).startswith("UNAUTHENTICATED")
    with Client(rig.server.target, token="root") as client:
        assert refusal(ask, client).startswith("UNAUTHENTICATED")
    with AdminClient(tiny.target) as admin:
        assert refusal(admin.status).startswith("UNIMPLEMENTED")


@pytest.mark.parametrize(
    ("flags", "admin"),
    [
        ({"host": "0.0.0.0"}, True),
        ({"host": "::"}, True),
        ({"token_file": "users"}, True),
        ({"admin_token_file": "admins"}, False),
    ],
)
def test_an_admin_service_that_others_could_reach_is_refused(flags, admin):
    check_admin_access(ServerSettings(model="m", host="localhost"), admin=True)
    with pytest.raises(StartupError, match="--admin-token-file"):
        check_admin_access(ServerSettings(model="m", **flags), admin)


def test_sigterm_in_a_pause_sends_the_waiting_requests_elsewhere(rig):
    with pausing_in_an_answer(rig, lambda: rig.admin.pause("keep")) as (_, stream):
        waiting = rig.later(refusal, ask, rig.client)
        eventually(lambda: rig.server.metric("num_requests_held"))
        rig.server.process.send_signal(signal.SIGTERM)
        ending = "UNAVAILABLE: the server is shutting down in a pause"
        assert [refusal(list, stream), waiting.result()] == [ending] * 2
    assert rig.server.wait_for_exit() == 0
