"""Text and stops, with a worker that answers each prompt with that prompt."""

import json
import shutil

import pytest

from headrace.client import Client, build_request
from headrace.v1 import inference_pb2 as api
from tests.checkpoints import PIECES, piece_backend, save_tokenizer
from tests.e2e.serving import Served, failure

TEXT = "one two three four 🙂 five"


@pytest.fixture(scope="module")
def client(echo):
    with Client(echo.target) as client:
        yield client


def test_an_emoji_is_never_sent_in_halves(client):
    ids = client.tokenize("🙂🦆 é")
    pieces = [each.text for each in client.stream(ids, max_tokens=len(ids))]
    assert "".join(pieces) == "🙂🦆 é"
    assert client.generate(ids, max_tokens=1).text == client.detokenize(ids[:1]) == "\ufffd"


@pytest.mark.parametrize(
    ("stop", "text", "stopped_by"),
    [
        (["ne two thr"], "o", "ne two thr"),
        (["three five"], TEXT, ""),  # half matches
        (["five and"], TEXT, ""),  # still held back at the end
        (["four", "o t"], "one tw", "o t"),
        (["🙂"], "one two three four ", "🙂"),
    ],
)
def test_stop_strings(client, stop, text, stopped_by):
    size = len(client.tokenize(TEXT))
    responses = list(client.stream(TEXT, max_tokens=size, stop=stop))
    whole = client.generate(TEXT, max_tokens=size, stop=stop)
    assert "".join(each.text for each in responses) == whole.text == text
    assert responses[-1].stop_string == whole.stop_string == stopped_by
    assert [id for each in responses for id in each.token_ids] == whole.token_ids


def test_min_tokens_outlasts_a_stop_string(client):
    assert client.generate("one two ", min_tokens=3, stop="two").text == "one two one "


@pytest.fixture(scope="module")
def pieces(tiny_folder, tmp_path_factory):
    """SentencePiece. Only the tokenizer names </s>, and only the config the plain token <EOT>."""
    folder, backend = tmp_path_factory.mktemp("pieces"), piece_backend()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_folder / name, folder)
    backend.add_tokens(["<EOT>"])
    save_tokenizer(folder, backend, eos_token="</s>", chat_template="{{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": len(PIECES)}))
    with Served(folder, echo_step_s=0) as server, Client(server.target) as client:
        yield client


def spelled(text):
    return [[*PIECES, "<EOT>"].index(piece) for piece in text.split()]


@pytest.mark.parametrize("eos", ["</s>", "<EOT>"])
def test_each_eos_ends_the_answer_and_has_no_text(pieces, eos):
    answer = pieces.generate(spelled(f"a {eos} b"), max_tokens=9, stop=[">", eos])
    assert (answer.text, [answer.stop_token_id]) == ("a", spelled(eos))


def test_a_plain_eos_that_is_ignored_is_text(pieces):
    assert pieces.generate(spelled("a <EOT> b"), max_tokens=3, ignore_eos=True).text == "a<EOT>b"


def test_an_answer_continues_a_raw_prompt_but_not_a_chat(pieces):
    assert pieces.generate("ab a", max_tokens=3).text == " ab a"
    assert pieces.generate(spelled("▁ab ▁a"), max_tokens=2).text == " ab a"
    assert pieces.generate([{"role": "user", "content": "ab a"}], max_tokens=2).text == "ab a"


@pytest.mark.parametrize(
    ("answer", "options", "text", "stopped_by"),
    [
        ("a <s> b", {"stop": ["<s>"]}, "a", "<s>"),
        ("b a <s> b", {"stop": ["a<s>b"]}, "b", "a<s>b"),
        ("b a </s>", {"stop": ["a</s>"]}, "b", "a</s>"),
        ("a <s> a <unk> b", {"stop": ["a<s>b", "b<unk>"]}, "aab", ""),
        ("a <0x3C> <0x73> <0x3E>", {"stop": ["<s>"]}, "a", "<s>"),  # typed out
        ("a <s> b", {"stop": ["s", "<s>a"]}, "ab", ""),  # a part of a marker is no marker
        ("b a <s> b", {"stop": ["ab", "<s>a"]}, "b", "ab"),
        ("a <s> b", {"stop": ["<s>"], "min_tokens": 2}, "ab", ""),
        ("a <0x0A> <0x0A> b", {"stop": ["\n\n"], "min_tokens": 3}, "a\n\nb", ""),
        ("a b b", {"stop": ["ab", "aba"], "min_tokens": 2}, "abb", ""),  # held back, yet too early
        ("a <0x0A> <0x0A> b", {"stop": ["\n\n"], "min_tokens": 2}, "a", "\n\n"),
    ],
)
def test_stop_strings_among_markers_and_byte_tokens(pieces, answer, options, text, stopped_by):
    ids = spelled(answer)
    responses = list(pieces.stream(ids, max_tokens=len(ids), **options))
    assert "".join(each.text for each in responses) == text
    assert responses[-1].stop_string == stopped_by


def test_the_second_of_two_eos_ids_stops_and_chat_needs_a_template(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, 256]}))
    (folder / "chat_template.jinja").unlink()
    with Served(folder, echo_step_s=0) as server, Client(server.target) as client:
        answer = client.generate([70, 300, 256, 71])
        assert (answer.token_ids, answer.stop_token_id) == ([70, 300, 256], 256)
        assert answer.text == client.detokenize([70]) == "g"
        answer = client.generate([256, 71, 72], ignore_eos=True, stop_token_ids=[72])
        assert (answer.token_ids, answer.finish_reason) == ([256, 71, 72], api.FINISH_REASON_STOP)
        assert not server.stub.GetModelInfo(api.GetModelInfoRequest()).has_chat_template
        chat = build_request([{"role": "user", "content": "a"}])
        assert failure(server.stub.GenerateStream(chat))[0] == "FAILED_PRECONDITION"
