import pytest

from tests.checkpoints import real_checkpoint, tiny_checkpoint
from tests.e2e.serving import Served


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real():
    with Served(real_checkpoint(), served_model_name="smol", kv_blocks=64, http_port=0) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """The real worker on a tiny model, with a pool of 128 tokens."""
    with Served(tiny_folder, kv_blocks=8, max_running=4) as server:
        yield server


@pytest.fixture(scope="session")
def echo():
    """SmolLM2's tokenizer, and a worker that repeats the prompt."""
    with Served(real_checkpoint(), echo_step_s=0.001, http_port=0) as server:
        yield server
