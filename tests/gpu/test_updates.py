"""New weights and sleep under captured graphs, and CUDA IPC between two real processes."""

from itertools import product
from unittest.mock import patch

import pytest
import torch

from headrace.client import AdminClient, Client
from headrace.wire.errors import StartupError
from headrace.wire.plan import Sampling
from headrace.wire.weights import FillWeights, Folder, Sleep, Wake
from tests import packers
from tests.checkpoints import tiny_checkpoint, tiny_variant
from tests.e2e.serving import Served
from tests.gpu.cases import SHAPE, VOCAB
from tests.worker.engine import Engine, random_prompts, reference_model
from tests.worker.updating import addresses, bits, command, log_on_failure, trained

pytestmark = pytest.mark.needs_gpu

SETTINGS = {"device": "cuda", "max_running": 4, "max_model_len": 2048}
WIDE = SHAPE | {"num_hidden_layers": 3, "intermediate_size": 2048, "dtype": "bfloat16"}
EXPERTS = {"moe_intermediate_size": 256, "num_local_experts": 16}
HYBRID = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8}
CASES = {  # a variant, its config, and the settings
    "dense": (None, {"tie_word_embeddings": True}, {}),
    "fp8": (None, {}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "block-fp8": (None, {}, {}),
    "experts": ("qwen3-moe", EXPERTS, {}),
    "int8-experts": ("qwen3-moe", EXPERTS, {"quantization": "int8"}),
    "hybrid": ("qwen3.5", HYBRID, {"speculate": "ngram", "kv_offload_gib": 0.5}),
}


def answers(engine):
    """From graphs of decoding and of prompts, and from a prompt that is too long for one."""
    engine.forget()
    return engine.generate(random_prompts([5, 300, 1500], VOCAB), 12, Sampling(logprobs=2), every=3)


def weights_of(engine):
    return engine.runner.forward.decoder.weights


def unequal_tensors(*engines):
    """Their places only, since pytest would take minutes to explain a difference in bytes."""
    pairs = zip(*(bits(weights_of(each)) for each in engines), strict=True)
    return [index for index, (one, other) in enumerate(pairs) if one != other]


@pytest.mark.parametrize("case", CASES)
def test_an_update_equals_a_fresh_load_and_outlasts_sleep(case, tmp_path):
    variant, config, settings = CASES[case]
    save = tiny_variant if variant else tiny_checkpoint
    old = save(tmp_path / "old", variant or "qwen3", **WIDE | config)
    new = trained(old, tmp_path / "new")
    for each in (old, new) if case == "block-fp8" else ():
        packers.block_fp8(each)
    fresh = Engine(new, kv_blocks=400, **SETTINGS, **settings)
    expected = answers(fresh)
    engine = Engine(old, admin=True, kv_blocks=400, **SETTINGS, **settings)
    before = addresses([weights_of(engine), engine.pools])
    assert answers(engine) != expected
    with patch.object(torch.cuda, "CUDAGraph", side_effect=AssertionError("a new capture")):
        for orders in [
            [FillWeights(Folder(str(new)))],
            [Sleep(), Wake()],
            [Sleep(keep_weights=False), FillWeights(Folder(str(new))), Wake()],
        ]:
            for order in orders:
                command(engine, order)
            assert not unequal_tensors(engine, fresh), orders
            assert answers(engine) == expected
    assert addresses([weights_of(engine), engine.pools]) == before


def test_sleep_frees_the_card_and_waking_needs_it_back(folder):
    def free():
        return torch.cuda.mem_get_info()[0]

    at_first, engine = free(), Engine(folder, admin=True, **SETTINGS)
    expected, taken = answers(engine), at_first - free()
    command(engine, Sleep())
    assert at_first - free() < 0.1 * taken
    hog = torch.empty(free() - taken // 2, dtype=torch.uint8, device="cuda")
    left = free()
    with pytest.raises(StartupError, match="stays asleep"):
        command(engine, Wake())
    assert free() >= left - (64 << 20)  # the driver may keep page tables
    del hog
    torch.cuda.empty_cache()
    command(engine, Wake())
    assert not any(pool.any() for each in engine.pools for pool in each.flatten().split(1 << 28))
    assert answers(engine) == expected


def test_a_trainer_on_the_same_gpu(folder, tmp_path):
    new = trained(folder, tmp_path / "new")
    with (
        Served(folder, admin=True, kv_blocks=400, **SETTINGS) as server,
        log_on_failure(server),
        Client(server.target) as client,
        AdminClient(server.target) as admin,
    ):

        def ask():
            answer = client.generate([1, 2, 3], max_tokens=9, temperature=0, logprobs=2)
            return list(answer.logprobs)

        before = ask()
        admin.update_weights(new)
        expected = ask()
        assert expected != before
        for dtype, same_gpu in product((torch.bfloat16, torch.float32), (False, True)):
            admin.update_weights(folder)
            assert ask() == before
            model = reference_model(new, dtype).cuda()
            admin.update_weights(model.named_parameters(), same_gpu=same_gpu)
            assert ask() == expected
        admin.sleep(keep_weights=False)
        admin.update_weights(model.state_dict(), same_gpu=True)
        del model
        torch.cuda.empty_cache()
        admin.wake()
        assert ask() == expected
