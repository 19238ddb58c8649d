import pytest

from tests.checkpoints import tiny_checkpoint
from tests.worker.engine import Engine, random_prompts


@pytest.fixture
def folder(tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    tiny_checkpoint(tmp_path, "qwen3", attention_bias=True, **shape)
    (tmp_path / "model.safetensors").unlink()
    return tmp_path


def test_a_config_alone_is_served_with_the_same_varied_answers_each_time(folder):
    first, second = (
        Engine(folder, random_weights=True, keep_logits=True).generate(
            random_prompts([9] * 4, 320), 4
        )
        for _ in range(2)
    )
    assert all(logits.isfinite().all() for answer in first for logits in answer.logits)
    assert [each.tokens for each in first] == [each.tokens for each in second]
    assert len({tuple(each.tokens) for each in first}) == 4
