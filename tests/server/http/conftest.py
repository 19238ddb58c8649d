import pytest

from headrace.server.text.tokenizer import Tokenizer
from tests.e2e.agents import QWEN_MARKERS, qwen_template
from tests.server.http.rig import Rig


@pytest.fixture(scope="session")
def qwen_tokenizer(tmp_path_factory):
    """A token for each byte, with Qwen3's markers and its real template."""
    from tests.checkpoints import byte_tokenizer

    tokenizer, folder = byte_tokenizer(), tmp_path_factory.mktemp("qwen")
    tokenizer.add_tokens(QWEN_MARKERS)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    return Tokenizer(folder, chat_template=str(qwen_template("qwen3")))


@pytest.fixture(scope="session")
def shared_rig(qwen_tokenizer):
    with Rig(qwen_tokenizer, max_waiting=4) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig, caplog):
    shared_rig.script.clear()
    shared_rig.tokens_at_once = 1
    yield shared_rig
    shared_rig.wait_until_idle()
    assert [each.message for each in caplog.get_records("call") if each.levelname == "ERROR"] == []
