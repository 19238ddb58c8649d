"""A checkpoint is tokenized by the rules that it was trained with."""

import json

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from headrace.server.text.tokenizer import Tokenizer
from headrace.wire.errors import StartupError
from tests.checkpoints import byte_tokenizer, piece_backend, save_tokenizer

TEXT = "ab a\n\nwörld 12 🙂"


def set_family(folder, family):
    config = {"model_type": family, "transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))


def byte_backend():
    return byte_tokenizer().backend_tokenizer


@pytest.mark.parametrize(
    ("family", "named_class", "make"),
    [
        ("qwen2", "PreTrainedTokenizerFast", piece_backend),  # CodeQwen1.5
        ("qwen3", "Qwen2Tokenizer", piece_backend),
        ("llama", "LlamaTokenizerFast", byte_backend),  # DeepSeek-R1-Distill-Llama
        ("mistral", "LlamaTokenizerFast", byte_backend),
        ("qwen3", "LlamaTokenizerFast", byte_backend),
    ],
)
def test_a_class_of_another_kind_does_not_overrule_the_file(tmp_path, family, named_class, make):
    own = make()
    set_family(save_tokenizer(tmp_path, own, tokenizer_class=named_class), family)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(TEXT) == own.encode(TEXT).ids
    assert tokenizer.decode(own.encode(TEXT).ids) == TEXT


def test_a_class_of_the_same_kind_keeps_its_say(tmp_path):
    own, decomposed = byte_backend(), "e\u0301"
    set_family(save_tokenizer(tmp_path, own, tokenizer_class="Qwen2Tokenizer"), "qwen2")
    ids = Tokenizer(tmp_path).encode(decomposed)
    assert ids == AutoTokenizer.from_pretrained(tmp_path).encode(decomposed)
    assert ids != own.encode(decomposed).ids


@pytest.mark.parametrize(("control_tokens", "expected"), [(1000, ["1", "2"]), (0, ["12"])])
def test_only_mistrals_own_vocabulary_gets_its_pattern(tmp_path, control_tokens, expected):
    """The file takes digits in threes, as Llama 3 does. Tekken takes them one by one."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = [f"<SPECIAL_{number}>" for number in range(control_tokens)]
    names += [char for char in alphabet if "\u0100" <= char <= "\u0120"]  # bytes 0 to 32
    names += [char for char in alphabet if char not in names]
    names += ["12", *(f"Ġ{number}" for number in range(100_000))]
    own = Backend(models.BPE({name: id for id, name in enumerate(names)}, [("1", "2")]))
    digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own.pre_tokenizer = pre_tokenizers.Sequence([digits, as_bytes])
    own.decoder = decoders.ByteLevel()
    set_family(save_tokenizer(tmp_path, own, tokenizer_class="LlamaTokenizerFast"), "mistral")
    assert [names[id] for id in Tokenizer(tmp_path).encode("12")] == expected


@pytest.fixture(params=["llama", "mistral", "phi3"])
def only_sentencepiece(request, tmp_path):
    with open(tmp_path / "tokenizer.model", "wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(["the mill stood by the river", "a wheel stood in the race"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    set_family(tmp_path, request.param)
    return tmp_path


def test_a_sentencepiece_model_alone_is_served(only_sentencepiece):
    theirs = SentencePieceProcessor(model_file=str(only_sentencepiece / "tokenizer.model"))
    ours, text = Tokenizer(only_sentencepiece), "the mill stood\nin the 🙂 river"
    assert ours.encode(text) == theirs.encode(text, add_bos=True)
    assert ours.decode(ours.encode(text)) == text
    cut_emoji = theirs.encode("the\n🙂")[:-1]
    assert ours.decode(cut_emoji) == theirs.decode(cut_emoji)


def test_a_cut_sentencepiece_model_is_named(only_sentencepiece):
    file = only_sentencepiece / "tokenizer.model"
    file.write_bytes(file.read_bytes()[:1001])
    with pytest.raises(StartupError, match=f"{file} is not a SentencePiece model"):
        Tokenizer(only_sentencepiece)
