import os
import shutil
import sys
from itertools import product
from unittest.mock import Mock

import pytest
import torch

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.start import choices

CARDS = [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(choices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (card := tmp_path / "nvidia0").touch()
    return card


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(old_driver, device):
    with pytest.raises(StartupError, match=r"cannot use it: .* driver .* too old .*--device cpu"):
        choices.open_device(EngineSettings(device=device))


def test_the_cpu_serves_if_it_is_asked_for_or_no_gpu_is_visible(old_driver, monkeypatch):
    assert choices.open_device(EngineSettings(device="cpu")).name == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choices.open_device(EngineSettings()).name == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    old_driver.rename(old_driver.with_name("nvidiactl"))
    assert choices.open_device(EngineSettings()).name == "cpu"


def test_flashinfer_finds_the_programs_that_pip_installed(old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(choices, "find_spec", lambda name: True)
    monkeypatch.setenv("PATH", "/nowhere")
    choices.require_gpu("this test")
    assert os.path.dirname(shutil.which("pytest")) == os.path.dirname(sys.executable)


@pytest.mark.parametrize("card", CARDS, ids=str)
def test_only_hopper_in_bfloat16_takes_the_hopper_path_and_is_paced_unasked(monkeypatch, card):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    gpu = Mock(torch=torch.device("cuda"))
    for dtype, kernels in product(["bfloat16", "float16"], ["auto", "portable", "general"]):
        settings = EngineSettings(dtype=dtype, kernels=kernels)
        expected = (card, dtype, kernels) == ((9, 0), "bfloat16", "auto")
        assert choices.takes_hopper_path(settings, gpu, getattr(torch, dtype)) == expected
        assert choices.paces_steps(settings, Mock(), gpu) == expected


def test_the_cpu_is_paced_only_if_asked_even_beside_a_hopper_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    cpu = choices.open_device(EngineSettings(device="cpu"))
    assert not choices.paces_steps(EngineSettings(dtype="bfloat16"), Mock(), cpu)
    assert choices.paces_steps(EngineSettings(max_step_ms=20), Mock(), cpu)
