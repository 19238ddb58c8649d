"""The records of base/draws.py and a row of logits, as Triton kernels read them."""

import triton
import triton.language as tl

from headrace.worker.base import draws

CHUNK = tl.constexpr(1024)  # of a row's logits, for one program
PIECE = tl.constexpr(64)  # of a chunk; the pieces' maxima tell where the likeliest tokens are

DRAW_FIELDS, SETTINGS_FIELDS = map(tl.constexpr, (draws.DRAW_FIELDS, draws.SETTINGS_FIELDS))
TABLE_ROW, NEXT_POSITION = map(tl.constexpr, (draws.TABLE_ROW, draws.NEXT_POSITION))
SEED_LOW, SEED_HIGH, SCALE = map(tl.constexpr, (draws.SEED_LOW, draws.SEED_HIGH, draws.SCALE))
TOP_K, TOP_P, MAX_GAP = map(tl.constexpr, (draws.TOP_K, draws.TOP_P, draws.MAX_GAP))
EXTRAS, PENALTIES, LOGPROBS = map(tl.constexpr, (draws.EXTRAS, draws.PENALTIES, draws.LOGPROBS))
FILTERS, PROCESSED = map(tl.constexpr, (draws.FILTERS, draws.PROCESSED))
TOP_LOGPROBS, PROMPT_LEN = map(tl.constexpr, (draws.TOP_LOGPROBS, draws.PROMPT_LEN))
BANNED_UNTIL, STOP_COUNT = map(tl.constexpr, (draws.BANNED_UNTIL, draws.STOP_COUNT))
STOP_IDS, REPETITION, LARGEST = map(tl.constexpr, (draws.STOP_IDS, draws.REPETITION, draws.LARGEST))
BIAS_COUNT, BIASED_IDS, BIASES = map(
    tl.constexpr, (draws.BIAS_COUNT, draws.BIASED_IDS, draws.BIASES)
)
PRESENCE, FREQUENCY = map(tl.constexpr, (draws.PRESENCE, draws.FREQUENCY))


@triton.jit
def load_float(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def chunk_logits(logits: tl.tensor, chunk: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The grid's second axis is the draw."""
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    row = logits + tl.program_id(1).to(tl.int64) * VOCAB
    return tl.load(row + tokens, tokens < VOCAB, other=-float("inf"))
