"""Markers are named by id, and are no part of any text."""

import pytest

from headrace.server.text.grammars.vocabulary import make_vocabulary
from headrace.wire.grammar import build_tokenizer
from tests.checkpoints import byte_tokenizer, piece_backend
from tests.grammars import matcher_of

ADDED = ["<think>", "[CALL]", "<b>"]


@pytest.fixture(params=["byte-level", "pieces"])
def backend(request):
    backend = piece_backend() if request.param == "pieces" else byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(ADDED)
    return backend


def seen_by_grammars(backend):
    markers = [*map(backend.token_to_id, ADDED[:2])]
    vocabulary = make_vocabulary(backend.to_str(), markers, [backend.token_to_id("</s>"), 99_999])
    return build_tokenizer(vocabulary), markers


def test_a_marker_matches_its_id_and_never_text(backend):
    tokenizer, markers = seen_by_grammars(backend)
    assert tokenizer.vocab_size == backend.get_vocab_size()
    in_string = matcher_of(tokenizer, json_schema='{"type": "string"}')
    assert in_string.consume_tokens(tokenizer.tokenize_str('"a'))
    for id in [*markers, tokenizer.eos_token]:
        assert not in_string.validate_tokens([id])
    for id in markers:
        assert matcher_of(tokenizer, grammar=f"start: <[{id}]>").validate_tokens([id]) == 1


def test_forced_text_that_spells_a_marker_stays_text(backend):
    tokenizer, _ = seen_by_grammars(backend)
    text = "a</s>" + "".join(ADDED)
    matcher = matcher_of(tokenizer, choices={"values": [text]})
    ids = []
    while not matcher.is_accepting():
        ids.append(matcher.compute_logit_bias().index(200))
        assert matcher.consume_token(ids[-1]), matcher.get_error()
    assert backend.decode(ids) == text


def test_a_string_takes_exactly_the_tokens_that_fit_its_length():
    backend = byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(["</s>"])
    words = ["z" * length for length in range(2, 36)]
    backend.add_tokens(words)
    vocabulary = make_vocabulary(backend.to_str(), [], [backend.token_to_id("</s>")])
    tokenizer = build_tokenizer(vocabulary)
    for most in range(1, 35):
        matcher = matcher_of(tokenizer, json_schema=f'{{"type": "string", "maxLength": {most}}}')
        assert matcher.consume_tokens(tokenizer.tokenize_str('"'))
        mask = matcher.compute_logit_bias()
        assert [word for word in words if mask[backend.token_to_id(word)]] == words[: most - 1]


def test_a_word_of_the_model_that_only_looks_special_is_text():
    backend = byte_tokenizer().backend_tokenizer
    spelled = backend.to_str().replace('"vocab":{"!":0', '"vocab":{"<td>":0')
    backend = backend.from_str(spelled)
    backend.add_tokens(["<td>"])
    tokenizer = build_tokenizer(make_vocabulary(backend.to_str(), [], [258]))
    assert matcher_of(tokenizer, regex=".*").validate_tokens([0]) == 1


def test_grammars_need_an_end_of_sequence_token():
    with pytest.raises(ValueError, match="no end-of-sequence"):
        make_vocabulary(piece_backend().to_str(), [], [99_999])
