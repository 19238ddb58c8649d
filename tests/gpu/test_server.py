import pynvml as nvml
import pytest

from headrace.client import build_request
from headrace.server.telemetry import gpu_metrics
from tests.checkpoints import tiny_checkpoint
from tests.e2e.serving import Served, eventually, failure

pytestmark = pytest.mark.needs_gpu


def gpu_users():
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByIndex(0)
    return {user.pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)}


def test_the_gpus_metrics_and_its_memory_once_the_server_is_killed(tmp_path):
    folder = tiny_checkpoint(tmp_path, dtype="bfloat16", head_dim=128)
    with Served(folder, device="cuda", kv_blocks=200, max_running=4) as server:
        for name in gpu_metrics._GAUGES:
            assert server.metric(f"gpu_{name}") > 0 or name == "utilization_ratio"
        assert server.metric("gpu_throttled", reason="hw_thermal") in (0, 1)
        worker = server.child("worker")
        call = server.stub.GenerateStream(build_request([70], ignore_eos=True))
        next(call)
        worker.suspend()
        if worker.pid not in gpu_users():
            pytest.skip("NVML does not see this container's process ids")
        server.process.kill()
        assert failure(call)[0] == "UNAVAILABLE"
        eventually(lambda: worker.pid not in gpu_users())
