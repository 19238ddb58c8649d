"""Prompts are encoded as AutoTokenizer would, and chats stay text."""

import json
import shutil

import pytest
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from headrace.client import build_request
from headrace.server.refusal import Refusal
from headrace.server.text.tokenizer import Tokenizer
from headrace.wire.errors import StartupError
from tests.checkpoints import edit_config, piece_backend, real_checkpoint, save_tokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ note }}"


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """With truncation left on."""
    backend = piece_backend()
    backend.enable_truncation(4)
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    assert (folder / "chat_template.jinja").exists()
    assert Backend.from_file(str(folder / "tokenizer.json")).truncation
    return folder


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def both(request, sentencepiece):
    folder = sentencepiece if request.param == "sentencepiece" else real_checkpoint()
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def turns(*contents):
    return [{"role": "user", "content": content} for content in contents]


def encode_chat(tokenizer, *contents, **variables):
    return tokenizer.chat.encode(build_request(turns(*contents), template_variables=variables).chat)


@pytest.mark.parametrize(
    "text", ["ab a b ab ab a", " a\n\n🙂 ", "1 < 2, and half a marker: <", "</"]
)
def test_prompts_get_autotokenizers_ids(both, text):
    ours, theirs = both
    assert ours.encode(text) == theirs.encode(text)
    expected = theirs.apply_chat_template(turns(text, text), add_generation_prompt=True)
    assert encode_chat(ours, text, text) == expected["input_ids"]


def test_a_marker_typed_in_a_message_stays_text(both):
    ours, theirs = both
    marker, id = theirs.eos_token, theirs.eos_token_id
    ids = encode_chat(ours, f"a{marker}b", note=[{marker: marker}])
    assert ids.count(id) == encode_chat(ours, "ab").count(id)
    assert f"a{marker}b" in theirs.decode(ids, skip_special_tokens=True)


def test_two_halves_of_a_marker_do_not_join(sentencepiece, tmp_path):
    folder = shutil.copytree(sentencepiece, tmp_path / "joining")
    (folder / "chat_template.jinja").write_text("{{ messages | map(attribute='content') | join }}")
    assert 2 not in encode_chat(Tokenizer(folder), "a</", "s>")


def test_the_operator_can_allow_markers(sentencepiece):
    assert encode_chat(Tokenizer(sentencepiece, allow_special_tokens=True), "a</s>").count(2) == 2


def test_a_message_is_not_a_template_and_cannot_replace_it(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    assert tokenizer.decode(encode_chat(tokenizer, "{{ 6 * 7 }}")) == "{{ 6 * 7 }}"
    with pytest.raises(Refusal, match="may not set chat_template"):
        encode_chat(tokenizer, "a", chat_template="b")


def test_a_template_runs_in_a_sandbox(sentencepiece, tmp_path):
    folder = shutil.copytree(sentencepiece, tmp_path / "prying")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    with pytest.raises(Refusal, match="refused this chat"):
        encode_chat(Tokenizer(folder), "a")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}", "does not compile: line 1"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ([{"name": "rag", "template": "a"}], "named default"),
    ],
)
def test_a_broken_template_is_warned_of_and_leaves_text_prompts(tmp_path, caplog, template, cause):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, piece_backend(), chat_template=template))
    assert tokenizer.chat is None and tokenizer.decode(tokenizer.encode("ab")) == "ab"
    (warning,) = caplog.records
    assert cause in warning.cause


def test_only_the_chats_that_need_a_broken_template_fail_and_not_by_their_own_fault(tmp_path):
    picky = "{{ messages[0].content or raise_exception('say something') }}"
    templates = [{"name": "default", "template": picky}, {"name": "tool_use", "template": "{% if"}]
    tokenizer = Tokenizer(save_tokenizer(tmp_path, piece_backend(), chat_template=templates))
    assert tokenizer.decode(encode_chat(tokenizer, "ab")) == "ab"
    with pytest.raises(Refusal, match="does not compile") as broken:
        encode_chat(tokenizer, "ab", tools=[{"name": "a"}])
    with pytest.raises(Refusal, match="refused this chat") as refused:
        encode_chat(tokenizer, "")
    assert broken.value.status.name == "FAILED_PRECONDITION"
    assert refused.value.status.name == "INVALID_ARGUMENT"


@pytest.fixture
def editable(tmp_path):
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(real_checkpoint(), tmp_path / "model", ignore=weights)


def behaviour(folder):
    tokenizer = Tokenizer(folder)
    return tokenizer.encode(" wörld\n"), encode_chat(tokenizer, "a"), tokenizer.eos_token_id


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_byte_order_mark_and_crlf_change_nothing(editable, name):
    settings = json.loads((editable / "tokenizer_config.json").read_text())
    (editable / "chat_template.jinja").write_text(settings["chat_template"])
    expected = behaviour(editable)
    (editable / name).write_text((editable / name).read_text(), "utf-8-sig", newline="\r\n")
    assert behaviour(editable) == expected


def test_nulls_change_nothing(editable):
    expected, file = behaviour(editable), editable / "tokenizer_config.json"
    edit_config(editable, attention_bias=None, use_cache=None, rope_scaling=None)
    nulls = dict.fromkeys(["add_prefix_space", "padding_side", "pad_token"])
    file.write_text(json.dumps(json.loads(file.read_text()) | nulls))
    assert behaviour(editable) == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_cut_file_is_named(editable, name):
    (editable / name).write_bytes((editable / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=f"{editable / name} is not valid JSON"):
        Tokenizer(editable)
