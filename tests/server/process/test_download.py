import pytest
from huggingface_hub.utils import filter_repo_objects

from headrace.server.process import download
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


def test_the_copies_in_gpt_osss_subfolders_are_not_fetched(tmp_path, monkeypatch):
    wanted = ["config.json", "model-00000-of-00002.safetensors"]
    copies = ["original/config.json", "original/model.safetensors", "metal/model.bin"]
    fetched = []

    def snapshot(name, revision, tqdm_class, **patterns):
        for file in filter_repo_objects(wanted + copies, **patterns):
            fetched.append(file)
            (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr(download, "_check_support", lambda *_: None)
    resolve_checkpoint("mill/gpt-oss", None, EngineSettings())
    assert fetched == wanted


def test_an_embedding_models_modules_are_fetched(tmp_path, monkeypatch):
    files = ["config.json", "modules.json", "1_Pooling/config.json", "model.safetensors"]

    def snapshot(name, revision, tqdm_class, **patterns):
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr(download, "_check_support", lambda *_: None)
    folder = resolve_checkpoint("mill/embedder", None, EngineSettings())
    assert all((folder / file).exists() for file in files)
