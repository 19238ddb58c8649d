import shutil

from safetensors.torch import load_file

from headrace.client import build_request
from headrace.v1.inference_pb2 import ScoreRequest
from tests.checkpoints import edit_tensors
from tests.e2e.serving import Served, failure


def test_a_float16_overflow_is_internal_counted_and_harmless(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][319] = 1e5
    # This token overflows only in the last MLP, so the tokens behind it are finite.
    tensors["model.embed_tokens.weight"][318, 0] = 1e3
    for name in ("gate", "up"):
        tensors[f"model.layers.1.mlp.{name}_proj.weight"][0, 0] = 50
    edit_tensors(folder, **tensors)
    with Served(folder, dtype="float16", kv_blocks=4) as server:

        def generate(prompt):
            return server.stub.Generate(build_request(prompt, max_tokens=6, temperature=0))

        before = generate([10, 11, 12])
        status, details = failure(lambda: generate([319] * 14))
        assert status == "INTERNAL" and "not finite" in details
        assert generate([10, 11, 12]).token_ids == before.token_ids
        assert server.metric("non_finite_requests_total") == 1
        assert "overflows this --dtype" in "".join(server.lines)
        score = ScoreRequest(token_ids={"ids": [10]}, continuation_ids={"ids": [318, 11]})
        assert failure(lambda: server.stub.Score(score))[0] == "INTERNAL"
        scored = build_request([10, 318, 11], max_tokens=1, prompt_logprobs=True)
        assert failure(lambda: server.stub.Generate(scored))[0] == "INTERNAL"
        assert server.metric("non_finite_requests_total") == 3
        server.wait_until_idle()
