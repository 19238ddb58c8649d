import gc

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.gpu.cases import SHAPE
from tests.worker.devices import any_device, device, pytest_runtest_setup  # noqa: F401


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), dtype="bfloat16", **SHAPE)


@pytest.fixture(autouse=True)
def _freed_engines():
    """An engine has cycles, and the next one counts what it holds as taken."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
