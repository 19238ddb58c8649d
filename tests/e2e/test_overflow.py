import shutil

from safetensors.torch import load_file

from headrace.client import build_request
from tests.checkpoints import edit_tensors
from tests.e2e.serving import Served, failure


def test_a_float16_overflow_is_internal_counted_and_harmless(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    embedding[319] = 1e5
    edit_tensors(folder, **{"model.embed_tokens.weight": embedding})
    with Served(folder, dtype="float16", kv_blocks=4) as server:

        def generate(prompt):
            return server.stub.Generate(build_request(prompt, max_tokens=6, temperature=0))

        before = generate([10, 11, 12])
        status, details = failure(lambda: generate([319] * 14))
        assert status == "INTERNAL" and "not finite" in details
        assert generate([10, 11, 12]).token_ids == before.token_ids
        assert server.metric("non_finite_requests_total") == 1
        assert "overflows this --dtype" in "".join(server.lines)
        server.wait_until_idle()
