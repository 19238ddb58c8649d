"""Follows grammars without a model, a byte at a time, and judges answers with `jsonschema`."""

import functools
import json

import jsonschema
import numpy as np
from tokenizers import Tokenizer, decoders, models

from headrace.server.text.grammars.lark import constraint_grammar, serialize
from headrace.server.text.grammars.vocabulary import make_vocabulary
from headrace.v1.inference_pb2 import Constraint
from headrace.wire.grammar import build_tokenizer, new_matcher

EOS = 256
# A walk leans towards what closes a value, and towards the digits at the edges of ranges.
_WEIGHTS = np.ones(EOS + 1)
_WEIGHTS[0x80:EOS] = 0.1
_WEIGHTS[[*b"0269\\"]] = 3
_WEIGHTS[[*b",]}", ord('"'), EOS]] = 10, 8, 8, 20, 20


@functools.cache
def byte_vocabulary():
    """A token's id is its byte."""
    backend = Tokenizer(models.BPE({f"<0x{b:02X}>": b for b in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<|end|>", "<|mark|>"])
    return make_vocabulary(backend.to_str(), [], [EOS])


@functools.cache
def _byte_tokenizer():
    return build_tokenizer(byte_vocabulary())


def matcher_of(tokenizer=None, **form):
    grammar = serialize(constraint_grammar(Constraint(**form)))
    return new_matcher(tokenizer or _byte_tokenizer(), grammar)


def allows(matcher, text):
    assert not matcher.is_error(), matcher.get_error()
    ids = [*text.encode(), EOS]
    return matcher.validate_tokens(ids) == len(ids)


def walk(matcher, draw, most=3000):
    """A random answer, or None if it has not ended after `most` bytes or cannot go on."""
    matcher, data = matcher.deep_copy(), bytearray()
    while len(data) < most:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: EOS + 1] > 0
        if matcher.is_error():
            return None
        totals = np.cumsum(allowed * _WEIGHTS)
        if (token := int(np.searchsorted(totals, draw.random() * totals[-1], "right"))) == EOS:
            return data.decode()
        matcher.consume_token(token)
        data.append(token)
    return None


def violation(schema, text):
    """Why `text` does not fit, or None. Formats count, as the newest draft defines them."""
    try:
        value = json.loads(text)
    except ValueError as error:
        return f"not JSON: {error}"
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=formats)
    error = next(validator.iter_errors(value), None)
    return error and f"{error.json_path}: {error.message}"
