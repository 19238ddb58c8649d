"""What Score and Embed make of a tokenizer, and of sentence-transformers' files."""

import json
import sys

import pytest
from msgspec.structs import replace

from headrace.server.refusal import Refusal
from headrace.server.requests.embedding import Embedder
from headrace.server.requests.embedding_modules import read_modules
from headrace.server.requests.gate import Gate
from headrace.server.requests.sampling_options import GenerationConfig
from headrace.server.requests.scoring import admit_score
from headrace.server.settings import ServerSettings
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.errors import StartupError
from headrace.wire.plan import Pooling
from tests.checkpoints import PIECES, piece_backend, save_tokenizer
from tests.server.requests.harness import CAPACITY

POOL, BERT, PROMPTS = (
    "p/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def modules(*kinds, paths=("", "p", "n", "x")):
    pairs = zip(kinds, paths, strict=False)
    return [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in pairs]


def saved(folder, files):
    usual = {"modules.json": modules("Transformer", "Pooling"), POOL: {"pooling_mode": "mean"}}
    for name, content in ({"config.json": {"model_type": "llama"}} | usual | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def gate_of(folder, **capacity):
    tokenizer = Tokenizer(save_tokenizer(folder, piece_backend()))
    limits = replace(CAPACITY, hidden_size=4, **capacity)
    return Gate(ServerSettings(model="m"), 0, limits, tokenizer, GenerationConfig())


def pieces(admitted):
    return [PIECES[id] for id in admitted.prompt_ids]


@pytest.mark.parametrize(("text", "expected"), [("b", ["b"]), ("a", ["a"]), (" ab", ["▁ab"])])
def test_a_continuation_gets_no_bos_no_space_and_no_token_of_the_context(tmp_path, text, expected):
    request = api.ScoreRequest(text="a", continuation_text=text)
    admitted = admit_score(gate_of(saved(tmp_path, {})), request)
    assert (pieces(admitted), admitted.sampling.first_scored) == (["<s>", "▁a", *expected], 2)


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, Pooling.LAST_TOKEN),
        ({"pooling_mode_weightedmean_tokens": True}, Pooling.WEIGHTED_MEAN),
        ({"pooling_mode": ["lasttoken"], "include_prompt": False}, Pooling.LAST_TOKEN),
        ({}, Pooling.MEAN),
    ],
)
def test_pooling_is_read_in_its_old_form_and_its_new(tmp_path, config, pooling):
    assert read_modules(saved(tmp_path, {POOL: config}))[:2] == (pooling, False)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "Dense"),
        ("modules.json", modules("Transformer", "Pooling", "Normalize", "Dense"), "Dense"),
        ("modules.json", [{"type": "custom.Transformer"}], "custom.Transformer"),
        ("modules.json", modules("Transformer"), "names no pooling"),
        ("modules.json", modules("Transformer", "Pooling", paths=("", "../p")), "the path '../p'"),
        ("modules.json", modules("Transformer", "Pooling", paths=("t", "p")), "the path 't'"),
        ("modules.json", modules("Transformer", "Pooling", paths=("", "q")), "q/config.json"),
        ("modules.json", {}, "Expected `array`"),
        (POOL, {"pooling_mode": "cls"}, "pooling 'cls'"),
        (POOL, {"pooling_mode_max_tokens": True, "pooling_mode_lasttoken": True}, "max with last"),
        (POOL, {"include_prompt": False}, "include_prompt"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        (BERT, {"do_lower_case": True}, "do_lower_case"),
        (BERT, {"modality_config": {"text": {}, "message": {}}}, "modality_config"),
        (BERT, {"max_seq_length": "long"}, "max_seq_length"),
        (PROMPTS, {"prompts": {"a": "b"}, "default_prompt_name": "c"}, "default_prompt_name 'c'"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, name, content, cause):
    with pytest.raises(StartupError, match=cause):
        read_modules(saved(tmp_path, {name: content}))


def test_a_newer_folder_has_its_limit_with_the_tokenizer(tmp_path):
    def limit(most, **older):
        files = {"tokenizer_config.json": {"model_max_length": most}, BERT: older}
        return read_modules(saved(tmp_path, files)).max_tokens

    assert (limit(7), limit(7, max_seq_length=9), limit(int(1e30))) == (7, 9, sys.maxsize)


def test_that_stops_the_start_only_of_a_model_without_a_head(tmp_path):
    folder = saved(tmp_path, {POOL: {"pooling_mode": "max"}})
    with pytest.raises(Refusal, match=r"cannot embed: p/config\.json: pooling 'max'"):
        Embedder(gate_of(folder)).check(api.EmbedRequest(inputs=[{"text": "a"}]))
    with pytest.raises(StartupError, match="pooling 'max'"):
        Embedder(gate_of(folder, has_head=False))


def test_the_folders_default_prompt_and_limit_apply(tmp_path):
    prompts = {"prompts": {"query": "a", "other": "b"}, "default_prompt_name": "query"}
    embedder = Embedder(gate_of(saved(tmp_path, {PROMPTS: prompts, BERT: {"max_seq_length": 2}})))
    (admitted,) = embedder.admit(api.EmbedRequest(inputs=[{"text": "b"}]))
    assert pieces(admitted) == ["<s>", "▁ab"]
    with pytest.raises(Refusal, match="more than the 2 tokens"):
        embedder.admit(api.EmbedRequest(inputs=[{"text": "bb"}]))
