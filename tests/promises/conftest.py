import pytest

from tests.e2e.serving import Served
from tests.promises.released import RELEASED


@pytest.fixture(scope="package")
def server():
    """Today's server on the release's checkpoint, set up by the release's variables."""
    variables = {"HEADRACE_SERVED_MODEL_NAME": "tiny", "HEADRACE_KV_BLOCKS": "16"}
    with Served(RELEASED / "int4", env=variables) as server:
        yield server
