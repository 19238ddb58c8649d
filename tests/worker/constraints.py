"""A small vocabulary with tokens of several bytes, some grammars, and checks of their answers."""

import json
import re
from functools import cache
from unittest.mock import patch

import jsonschema
import numpy as np
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace.wire.drafts import DraftCosts
from headrace.wire.grammar import build_tokenizer, new_matcher
from headrace.wire.plan import Sampling, Vocabulary
from tests.worker.engine import Engine, random_prompts

LIMITS = {"max_running": 6, "kv_blocks": 128, "block_size": 8, "max_model_len": 160}
FREE = DraftCosts(0, 0, 0, 0)
MOST = 90  # tokens; every answer under these grammars is shorter
PROMPTS = random_prompts([1, 7, 30, 16, 9], 256)

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "is_on_the_river": {"type": "boolean"},
        "wheels": {"type": "array", "items": {"enum": ["over", "under", 7]}, "maxItems": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["name", "is_on_the_river", "wheels", "age"],
    "additionalProperties": False,
}
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, overrides=LAYOUT)
PATTERN = "((ab|er|[0-2]) ){8,12}end"
REGEX = f"start: /{PATTERN}/"
LIMITED = 'start: text "\\nthe end"\ntext[max_tokens=20]: /[ -~]*/'  # it cannot roll back
# No mask over its second token is within the limits.
EXPLOSIVE = 'start: "!" x\nx: ' + " | ".join(f'"?" y{n}' for n in range(2100))
EXPLOSIVE += "".join(f'\ny{n}: "{n}"' for n in range(2100))

_MERGES = ['" :', '" ,', 'Ġ "', "e r", "a b", "n a", "m e", "na me", "t h", "th e", "e e", "1 2"]
EOS = (256 + len(_MERGES), 257 + len(_MERGES))
SIZE = EOS[-1] + 1  # heads are larger


@cache
def vocabulary():
    merges = [tuple(each.split()) for each in _MERGES]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|done|>"])
    return Vocabulary(backend.to_str(), EOS)


@cache
def tokenizer():
    return build_tokenizer(vocabulary())


def start(folder, **settings):
    return Engine(folder, vocabulary=vocabulary(), **LIMITS | settings)


def one_by_one(engine, prompts, samplings):
    """Plain masked decoding: no drafts, and a step is planned only when the last has ended."""
    engine.forget(draft_costs=None)
    with patch("headrace.scheduler.speculation.MAX_FORCED_ROWS", 0):
        answers = engine.generate(prompts, MOST, samplings, depth=1)
    assert_valid(answers, samplings)
    assert engine.scheduler.load().draft_tokens == 0
    return answers


def tokens(answers):
    return [each.tokens for each in answers]


def under(grammar, temperature=0.0, **options):
    return Sampling(temperature, grammar=grammar, **{"stop_ids": EOS} | options)


def text_of(answer):
    return tokenizer().decode_str([token for token in answer.tokens if token not in EOS])


def allowed(grammar, tokens, vocab_size):
    """[tokens, vocab_size]: what the grammar allows in each token's place."""
    matcher, masks = new_matcher(tokenizer(), grammar), torch.zeros(len(tokens), vocab_size).bool()
    for mask, token in zip(masks, tokens, strict=True):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        mask[:SIZE] = torch.from_numpy(bits[:SIZE])[:vocab_size]
        assert mask[token] and matcher.consume_token(token) and not matcher.is_error()
    return masks


def assert_valid(answers, samplings):
    for answer, sampling in zip(answers, samplings, strict=True):
        assert not answer.failed
        if sampling.grammar:
            assert answer.tokens[-1] in EOS and max(answer.tokens) < SIZE
        if sampling.grammar == JSON:
            jsonschema.validate(json.loads(text_of(answer)), SCHEMA)
        elif sampling.grammar == REGEX:
            assert re.fullmatch(PATTERN, text_of(answer))
