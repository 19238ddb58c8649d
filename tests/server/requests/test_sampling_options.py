import json

import pytest

from headrace.server.requests.sampling_options import GenerationConfig, read_generation_config
from headrace.wire.errors import StartupError


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token_id": [1, 2], "text_config": {"eos_token_id": 1}},
        {"eos_token_id": None, "text_config": {"eos_token_id": [1, 2]}},
    ],
)
def test_the_models_eos_stands_in_for_one_that_is_missing(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_generation_config(tmp_path) == GenerationConfig(eos_token_id=[1, 2])
    own = '{"do_sample": false, "eos_token_id": null, "top_k": null}'
    (tmp_path / "generation_config.json").write_text(own, "utf-8-sig")
    assert read_generation_config(tmp_path) == GenerationConfig(False, eos_token_id=[1, 2])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", ['{"eos_token_id": "2"}', "{", "[]"])
def test_a_mistake_names_the_file_that_holds_it(tmp_path, name, text):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=f"/{name}"):
        read_generation_config(tmp_path)


def generation_config(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, **fields}))
    return read_generation_config(folder)


@pytest.mark.parametrize(
    ("name", "value"), [("top_p", 0), ("top_k", -5), ("min_p", 2), ("temperature", -1)]
)
def test_an_invalid_sampling_value_matters_only_when_sampling(tmp_path, name, value):
    for greedy in ({"do_sample": False}, {"temperature": 0}, {"top_k": 1}):
        if name not in greedy:
            valid = {"top_p": 0.5, "min_p": 0.25, **greedy}
            read = generation_config(tmp_path, **valid | {name: value})
            valid.pop(name, None)
            assert read == GenerationConfig(eos_token_id=2, **valid)
    with pytest.raises(StartupError, match=name):
        generation_config(tmp_path, do_sample=True, **{name: value})


def test_a_penalty_matters_to_a_greedy_model_too(tmp_path):
    with pytest.raises(StartupError, match="repetition_penalty"):
        generation_config(tmp_path, do_sample=False, top_p=0, repetition_penalty=0)


@pytest.mark.parametrize("fields", [{"temperature": 1e39}, {"top_k": 2**31}, {"top_k": 1.5}])
def test_a_default_must_fit_the_field_of_a_request(tmp_path, fields):
    with pytest.raises(StartupError, match=next(iter(fields))):
        generation_config(tmp_path, **fields)


def test_the_files_ways_of_saying_off_and_greedy_become_ours(tmp_path):
    defaults = generation_config(tmp_path, top_k=-1, do_sample=False, temperature=0.7).defaults
    assert (defaults["top_k"], defaults["temperature"]) == (0, 0)
