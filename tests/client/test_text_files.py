"""Each command reads text the same, however an editor or a shell saved it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.cli import main
from headrace.cli.prompt_file import read_prompts
from headrace.v1.inference_pb2 import GenerateResponse
from headrace.wire.json_file import read_json
from headrace.wire.text_file import decode_lines
from tests.e2e.serving import eventually


@pytest.fixture(
    params=[
        ("", "utf-8", "\n"),
        ("", "utf-8", "\r"),
        ("\ufeff", "utf-8", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("\ufeff", "utf-16-be", "\n"),
    ],
    ids=ascii,
)
def saved(request, tmp_path):
    mark, encoding, newline = request.param

    def save(text):
        (file := tmp_path / "saved.txt").write_text(mark + text, encoding, newline=newline)
        return file

    return save


def run(command, server, monkeypatch, stdin):
    with open(stdin) as opened:
        monkeypatch.setattr("sys.stdin", opened)
        return main([*command, "--target", server.target])


def questions(server):
    return [call.request.chat.messages[-1].content for call in server.calls]


def test_standard_input(server, saved, monkeypatch):
    file = saved("héllo\n\n上 🌊")  # in UTF-16, 上 has a newline's byte in it
    assert run(["chat"], server, monkeypatch, file) == 0
    assert run(["generate", "-"], server, monkeypatch, file) == 0
    assert questions(server) == ["héllo", "上 🌊", "héllo\n\n上 🌊"]


def test_lines_are_the_same_wherever_a_pipe_cuts_them(saved):
    one_by_one = [bytes([byte]) for byte in saved("héllo\n\n上 🌊").read_bytes()]
    assert list(decode_lines(one_by_one, "a pipe")) == ["héllo", "", "上 🌊"]


def test_chat_answers_a_line_before_its_pipe_ends(server, monkeypatch):
    reader, writer = os.pipe()
    with ThreadPoolExecutor() as pool, open(writer, "wb", buffering=0) as pipe:
        status = pool.submit(run, ["chat"], server, monkeypatch, reader)
        pipe.write(b"hello\n")
        assert eventually(lambda: questions(server)) == ["hello"]
    assert status.result() == 0


def test_an_answer_survives_a_locale_that_lacks_its_letters(server, tmp_path, monkeypatch):
    server.script = [lambda *_: iter([GenerateResponse(text="café")])]
    with open(tmp_path / "out.txt", "w", encoding="ascii") as stdout:
        monkeypatch.setattr("sys.stdout", stdout)
        assert main(["generate", "hi", "--target", server.target]) == 0
    assert (tmp_path / "out.txt").read_text() == "caf\\xe9\n"


def test_a_token_file(server, saved):
    file = saved("# für uns\n\n s3cret \nanother\n")
    assert main(["generate", "hi", "--token-file", str(file), "--target", server.target]) == 0
    assert server.calls[0].metadata["authorization"] == "Bearer s3cret"


def test_a_json_file(saved):
    assert read_json(saved('{\n"name": "é"}\n')) == {"name": "é"}


def test_logged_requests_as_prompts(saved):
    parts = [{"type": "text", "text": "é"}, {"type": "text", "text": "b"}]
    logged = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    file = saved(json.dumps({"model": "m", "messages": logged}) + '\n{"prompt": "上"}\n')
    chat = [{"role": "user", "content": "é\nb"}, {"role": "assistant", "content": ""}]
    assert list(read_prompts(file).values()) == [chat, "上"]


@pytest.mark.parametrize("command", [["chat"], ["generate", "-"], ["perplexity", "old.txt"]])
def test_another_encoding_is_refused_by_line(server, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.txt").write_text("tea\ncafé noir\n", "cp1252")
    assert run(command, server, monkeypatch, "old.txt") == 2
    assert "line 2, is not UTF-8 text" in capsys.readouterr().err
