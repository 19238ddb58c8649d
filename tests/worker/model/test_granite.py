import pytest

from headrace.cli import main
from tests.checkpoints import tiny_checkpoint
from tests.gpu import cases
from tests.worker.engine import Engine, random_prompts, relative_error
from tests.worker.model.test_parity import Case
from tests.worker.ranks import TwoRanks

MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.22,
    "logits_scaling": 8,
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("granite"), "granite", **MULTIPLIERS)
    return folder, Case(folder, *random_prompts([128], 320))


def test_it_gives_transformers_logits_whole_and_chunked(granite):
    _, case = granite
    case.check(*case.engine.generate([case.prompt], 64))
    case.engine.forget(max_batch_tokens=29)
    case.check(case.engine.generate([*case.others(9), case.prompt], 64)[1])


@pytest.mark.slow
def test_on_two_ranks_and_quantized(granite, tmp_path):
    folder, case = granite
    with TwoRanks() as ranks:
        for (answer,), _, _ in ranks.generate(folder, [case.prompt], 8, keep_logits=True):
            assert answer.logits[-1] == pytest.approx(case.logits[7].numpy(), abs=1e-5)
    assert main(["quantize", str(folder), str(tmp_path), "--calibration-tokens", "512"]) == 0
    (answer,) = Engine(tmp_path, keep_logits=True).generate([case.prompt], 1)
    assert 0 < relative_error(answer.logits[0], case.logits[0]) < 0.05


@pytest.mark.needs_gpu
@pytest.mark.parametrize("kernels", ["auto", "general"])
def test_on_a_gpu(tmp_path, kernels):
    shape = cases.SHAPE | MULTIPLIERS | {"tie_word_embeddings": True}
    cases.Case(
        tiny_checkpoint(tmp_path, "granite", "bfloat16", **shape), kernels
    ).check_a_mixed_batch()
