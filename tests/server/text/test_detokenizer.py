"""Pieces join to one decode, continue their prompt, and are sent as soon as they are whole."""

import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders

from headrace.server.text.detokenizer import FallbackDetokenizer, TextDecoder
from tests.checkpoints import PIECES, piece_backend, real_checkpoint


@pytest.fixture(scope="module", params=["byte-level", "nested byte-level", "fallback", "metaspace"])
def backend(request):
    if "byte-level" in request.param:
        backend = Backend.from_file(str(real_checkpoint() / "tokenizer.json"))
    else:
        backend = piece_backend()
    if request.param == "nested byte-level":
        backend.decoder = decoders.Sequence([decoders.ByteLevel()])
    if request.param == "metaspace":
        backend.decoder = decoders.Metaspace()
    return backend


def decoder_of(backend):
    added = backend.get_added_tokens_decoder()
    return TextDecoder(backend, {id for id, token in added.items() if token.special})


def joined(detokenizer, ids):
    return "".join(map(detokenizer.push, ids)) + detokenizer.unsettled()


def random_ids(backend, count):
    draw, size = random.Random(0), backend.get_vocab_size()
    telling = [*backend.encode("a ab 🙂é中 b\ufffd").ids, 0, 1, 2, size + 5]
    for _ in range(count):
        yield [draw.choice([*telling, draw.randrange(size)]) for _ in range(12)]


def test_pieces_join_to_one_decode_of_all_the_ids(backend):
    decoder = decoder_of(backend)
    for ids in random_ids(backend, 2000):
        text, theirs = joined(decoder.new_detokenizer(), ids), backend.decode(ids)
        assert text == decoder.decode(ids)
        # With byte fallback, the library also replaces the good neighbours of a bad byte.
        assert text == theirs or ("\ufffd" in theirs and backend.model.byte_fallback)


def test_a_prompt_and_its_answer_read_as_one_text(backend):
    decoder = decoder_of(backend)
    ids = [1, *backend.encode("a ab 🙂é\n中 b").ids, 2, 2, 2, 2, 2, *backend.encode(" ab").ids]
    whole = decoder.decode(ids)
    for cut in range(len(ids) + 1):
        read = decoder.decode(ids[:cut]).rstrip("\ufffd")
        assert read + joined(decoder.new_detokenizer(ids[:cut]), ids[cut:]) == whole


def test_a_character_that_the_prompt_leaves_unfinished_does_not_stain_the_answer(backend):
    decoder = decoder_of(backend)
    half, answer = backend.encode("🦆").ids[:-1], [backend.token_to_id("b")]
    assert joined(decoder.new_detokenizer(half), answer) == "b"
    assert joined(decoder.new_detokenizer(half), []) == ""


def test_a_byte_level_prompt_that_ends_in_ascii_is_read_no_further_back(monkeypatch):
    backend = Backend.from_file(str(real_checkpoint() / "tokenizer.json"))
    decoder, ids, read = decoder_of(backend), backend.encode("the old mill stood").ids, []
    spell = decoder._spell
    monkeypatch.setattr(decoder, "_spell", lambda token: read.append(token) or spell(token))
    decoder.new_detokenizer(ids)
    assert read == ids[-1:]


def byte_tokens(data):
    return [PIECES.index(f"<0x{byte:02X}>") for byte in data]


def test_byte_tokens_are_sent_as_soon_as_their_character_is_whole():
    push = decoder_of(piece_backend()).new_detokenizer().push
    assert [*map(push, byte_tokens("\né\n▁".encode()))] == ["\n", "", "é", "\n", "", "", "▁"]


def test_a_bad_byte_spoils_only_itself():
    decoder, ids = decoder_of(piece_backend()), [1, *byte_tokens(b"\n\xff\xc3\xa9\xf0\x9f")]
    assert decoder.decode(ids) == "\n\ufffdé\ufffd\ufffd"
    assert decoder.decode(ids, skip_special_tokens=False) == "<s>\n\ufffdé\ufffd\ufffd"


@pytest.mark.parametrize("unit", [b"\n", "🙂".encode(), b"\xff", b"\xf0"])
def test_a_run_of_byte_tokens_takes_linear_work(unit):
    backend, decoded = piece_backend(), []

    def join(spellings):
        decoded.extend(spellings)
        return backend.decoder.decode(spellings)

    detokenizer, ids = FallbackDetokenizer(join, backend.id_to_token), byte_tokens(unit * 500)
    for token in ids:
        detokenizer.push(token)
        detokenizer.unsettled()
    assert len(ids) <= len(decoded) <= 10 * len(ids)
