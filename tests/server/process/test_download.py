import pytest

from headrace.server.process.download import resolve_checkpoint
from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_warned_of_beside_weights_and_refused_alone(tmp_path, caplog, name):
    def resolve():
        return resolve_checkpoint(str(tmp_path), None, EngineSettings())

    (tmp_path / "config.json").touch()
    (tmp_path / "model.safetensors").touch()
    assert resolve() == tmp_path and not caplog.messages
    (tmp_path / name).touch()
    assert resolve() == tmp_path and "is not applied" in caplog.text
    (tmp_path / "config.json").unlink()
    with pytest.raises(StartupError, match="it is an adapter"):
        resolve()
