"""Grammars as llguidance reads them. The server checks one just as the worker will run it."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headrace.wire.plan import Vocabulary

# Other requests wait for a step's masks, so these bound a mask's work as well as a compilation's.
# They are llguidance's defaults. Its verbose errors would quote the grammar and the answer.
LIMITS = LLParserLimits(verbose_errors=False)

# A slice is a set of tokens that llguidance can allow at once, while it walks a trie of the others.
# Its shortest default has 10 characters, so near a string's `maxLength` it would walk them all.
_PLAIN = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_PLAIN}{{1,{most}}}" for most in (5, 6, 7, 8, 10, 13, 30)),
    f"{_PLAIN}+",
]


def build_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Takes about a second for 100,000 tokens. Raises ValueError if llguidance cannot read it.

    It has the tokenizer's size and not the head's, so no grammar can allow the head's padding.
    """
    return LLTokenizer(vocabulary.tokenizer_json, eos_token=[*vocabulary.eos_ids], slices=_SLICES)


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles without the interpreter lock. It never raises: ask `is_error` and `get_error`."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
