import shutil

import pytest

from headrace.client import build_request
from headrace.v1.inference_pb2 import GetModelInfoRequest
from tests.checkpoints import edit_config
from tests.e2e.mock_hub import MockHub
from tests.e2e.serving import Served


@pytest.fixture
def hub(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "tiny")
    with MockHub(tmp_path) as hub:
        yield hub


def weights(hub):
    return [name for name in hub.downloads if not name.endswith((".json", ".jinja"))]


def refusal(model, hub, **flags):
    with Served(model, wait=False, env=hub.env, **flags) as server:
        assert server.wait_for_exit() == 1
    return server.logs(level="error")[-1]["message"]


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, tiny_folder):
    edit_config(hub.root / "tiny", model_type="mamba")
    assert "model_type 'mamba' is not supported" in refusal("mill/tiny", hub)
    as_draft = refusal(tiny_folder, hub, speculate="mill/tiny")
    assert as_draft.startswith("--speculate") and "'mamba' is not supported" in as_draft
    assert weights(hub) == []


def test_so_is_one_that_the_flags_do_not_fit(hub):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    edit_config(hub.root / "tiny", quantization_config=gptq)
    assert "the checkpoint is already" in refusal("mill/tiny", hub, quantization="fp8")
    assert weights(hub) == []


def test_random_weights_are_served_on_two_ranks_without_a_download(hub):
    with Served("mill/tiny", env=hub.env, random_weights=True, tensor_parallel=2) as server:
        assert server.logs("--random-weights is on, so answers are meaningless")
        answer = server.stub.Generate(build_request("mill", max_tokens=5, ignore_eos=True))
    assert len(answer.token_ids) == 5
    assert weights(hub) == []


def test_a_model_is_downloaded_once_and_then_starts_offline_without_the_check(hub):
    for name in ("adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin"):
        (hub.root / "tiny" / name).write_text("{}")
    with Served("mill/tiny", echo_step_s=0, env=hub.env) as server:
        assert server.stub.GetModelInfo(GetModelInfoRequest()).model == "mill/tiny"
        assert server.logs("checking that the model is supported")
    assert weights(hub) == ["tiny/model.safetensors"]
    for listing in hub.root.rglob("trees"):  # which the caches of older hub clients lack
        shutil.rmtree(listing)
    with Served("mill/tiny", echo_step_s=0, env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert not server.logs("checking that the model is supported")
