"""What the sampling kernels are told, as records of 32-bit fields.

A draw is one token to sample, and is staged with each step. A row's settings are written once, as
a request joins.
"""

import math
import struct

from headrace.wire.plan import MAX_LOGIT_BIASES, MAX_STOP_IDS, MIN_TEMPERATURE, Sampling

# A draw: the token's index in the step, the row and position to fill, then how to draw.
INDEX, TABLE_ROW, NEXT_POSITION, TOP_K, SEED_LOW, SEED_HIGH = range(6)
# These are float32. SCALE is 1 / temperature, or 0 for greedy. MAX_GAP is min-p, as a distance
# below the best logit.
SCALE, TOP_P, MAX_GAP = range(6, 9)
DRAW_FIELDS = 12
WHERE_TO_DRAW, _HOW_TO_DRAW = struct.Struct("<iii"), struct.Struct("<iQfff12x")

# Extras are the kernels that a row needs beyond the plain draw. Each mix has its own graphs.
FILTERS, PENALTIES, LOGPROBS, MASKS = 1, 2, 4, 8  # biases and `min_tokens` count as penalties
WITH_SETTINGS = PENALTIES | LOGPROBS  # the kernels that read a row's settings
ALL_EXTRAS = range(16)
PROCESSED = 16  # beside them in a row's settings. It needs no other kernel, and so no graph.

# A row's settings. Zeros ask for nothing. No stop id is drawn at a position below BANNED_UNTIL.
EXTRAS, TOP_LOGPROBS, PROMPT_LEN, BANNED_UNTIL, STOP_COUNT, BIAS_COUNT = range(6)
REPETITION, PRESENCE, FREQUENCY, STOP_IDS = range(6, 10)  # the first three are float32
BIASED_IDS = STOP_IDS + MAX_STOP_IDS
BIASES = BIASED_IDS + MAX_LOGIT_BIASES  # float32
SETTINGS_FIELDS = BIASES + MAX_LOGIT_BIASES

# Keeps the harshest penalty and the highest temperature finite.
LARGEST = 1e30


def how_to_draw(sampling: Sampling) -> bytes:
    """A draw's fields from TOP_K on."""
    if sampling.temperature < MIN_TEMPERATURE:
        return _HOW_TO_DRAW.pack(0, 0, 0, 1, math.inf)
    temperature = min(sampling.temperature, LARGEST)
    max_gap = temperature * abs(math.log(sampling.min_p)) if sampling.min_p else math.inf
    scale = 1 / temperature
    return _HOW_TO_DRAW.pack(sampling.top_k, sampling.seed, scale, sampling.top_p, max_gap)


def extras_of(sampling: Sampling) -> int:
    filters = sampling.top_k or sampling.top_p < 1 or sampling.min_p
    strengths = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    return (
        FILTERS * bool(filters and sampling.temperature >= MIN_TEMPERATURE)
        | PENALTIES * bool(strengths != (1, 0, 0) or sampling.min_tokens or sampling.logit_bias)
        | LOGPROBS * (sampling.logprobs is not None)
        | MASKS * bool(sampling.grammar)
    )


def row_settings(sampling: Sampling, prompt_len: int) -> bytes:
    stop_ids = sampling.stop_ids if sampling.min_tokens else ()
    settings = struct.pack(
        f"<6i3f{len(stop_ids)}i",
        *(extras_of(sampling) | PROCESSED * sampling.processed_logprobs, sampling.logprobs or 0),
        *(prompt_len, prompt_len + sampling.min_tokens, len(stop_ids), len(sampling.logit_bias)),
        min(max(sampling.repetition_penalty, 1 / LARGEST), LARGEST),
        *(sampling.presence_penalty, sampling.frequency_penalty, *stop_ids),
    )
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        settings = settings.ljust(4 * BIASED_IDS, b"\0") + struct.pack(f"<{len(ids)}i", *ids)
        settings = settings.ljust(4 * BIASES, b"\0") + struct.pack(f"<{len(ids)}f", *biases)
    return settings
