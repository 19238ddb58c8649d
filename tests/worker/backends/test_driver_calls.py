import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.worker.devices import HAS_GPU
from tests.worker.updating import trained

HERE = Path(__file__).parent


@pytest.mark.skipif(HAS_GPU, reason="tests/gpu has the real driver")
def test_sleep_and_ipc_on_a_mock_of_the_driver(tiny_folder, tmp_path):
    """In a process of its own, which then takes the mock for libcuda."""
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    building = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(
        ["gcc", *building, HERE / "driver.c", "-o", tmp_path / "libcuda.so.1"], check=True
    )
    folders = tiny_folder, trained(tiny_folder, tmp_path / "new")
    subprocess.run(
        [sys.executable, "-m", "tests.worker.backends.on_driver", *folders],
        env=os.environ | {"LD_PRELOAD": str(tmp_path / "libcuda.so.1")},
        cwd=HERE.parents[2],
        check=True,
    )
