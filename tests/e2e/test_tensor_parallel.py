"""Several ranks give one rank's tokens, and live and die together."""

import pytest

from headrace.client import build_request
from headrace.wire.errors import StartupError
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served, failure
from tests.worker.engine import Engine


def test_smollm2_on_three_ranks_with_preemption_speculation_and_offload(real):
    texts = ["One, two, three. One, two, three. One, two,", "The mill stood by", "def add(a, b):"]
    requests = [
        build_request(text, temperature=0, max_tokens=36, ignore_eos=True) for text in texts
    ]
    flags = {"kv_blocks": 7, "max_running": 3, "max_batch_tokens": 32, "kv_offload_gib": 0.1}
    with Served(real_checkpoint(), tensor_parallel=3, speculate="ngram", **flags) as server:
        calls = [server.stub.Generate.future(request) for request in requests]
        ours = [call.result().token_ids for call in calls]
        # Whether drafts paid above depends on the order of arrival. For one request they do.
        alone = build_request(texts[0], temperature=0, max_tokens=10)
        assert server.stub.Generate(alone).token_ids == ours[0][:10]
        for name in ("num_preemptions", "spec_decode_num_accepted_tokens"):
            assert server.metric(f"{name}_total") > 0
        assert server.metric("host_cache_moved_bytes_total", direction="to_device") > 0
    assert ours == [real.stub.Generate(request).token_ids for request in requests]


def test_one_ranks_death_ends_all(tiny_folder):
    with Served(tiny_folder, tensor_parallel=2) as server:
        call = server.stub.GenerateStream(build_request([70], ignore_eos=True))
        next(call)
        (victim,) = (c for c in server.child("worker").parent().children() if is_second(c))
        victim.kill()
        assert failure(call)[0] == "UNAVAILABLE"
        assert server.wait_for_exit() == 1
        assert "worker1 got signal 9" in server.logs(level="error", process="server")[0]["message"]


def is_second(process):
    return '"rank":1' in process.cmdline()[-1]


def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(StartupError, match=r"2 does not divide this model; these do: 1, 3$"):
        Engine(real_checkpoint(), tensor_parallel=2)
