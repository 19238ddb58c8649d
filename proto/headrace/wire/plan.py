"""What the scheduler and the worker say to each other.

Each running request holds a row of the worker's tables: its tokens, its sampling settings, and a
block table for each cache. A plan carries only what changed there, and which tokens to compute.
"""

import enum
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from headrace.wire.adapters import NO_ADAPTER
from headrace.wire.arithmetic import ceil_div
from headrace.wire.commands import Obeyed, WorkerCommand, Working
from headrace.wire.drafts import DraftCosts, DraftLimits

# Padding writes its KV here, so this block is never lent. Requests get 1..CacheSpec.blocks.
RESERVED_BLOCK = 0
# A plan stops taking joins once they hold this many tokens, so that it fits the channel.
MAX_JOIN_TOKENS = 1 << 20
# Token ids travel packed as native int32: `array.array(TOKEN_TYPECODE)`.
TOKEN_TYPECODE = "i"
# The most ids that may end one request, the checkpoint's EOS ids included.
MAX_STOP_IDS = 128
# The most tokens whose logits one request may bias.
MAX_LOGIT_BIASES = 1024
# A lower temperature is greedy: dividing by it could overflow, and picks the same token anyway.
MIN_TEMPERATURE = 1e-5
# Recurrent states are snapshotted at multiples of this many tokens. It is one of every block size.
SNAPSHOT_INTERVAL = 64
# A snapshot inside a run lies at least this many tokens after the run's start, or the one before.
SNAPSHOT_SPACING = 34


class Failure(enum.IntEnum):
    """Why a request cannot go on. A result holds one in place of a token."""

    NOT_FINITE = -1  # its logits
    NO_TOKEN = -2  # its grammar allows none, or only stop ids that `min_tokens` bans
    GRAMMAR_LIMIT = -3  # following its grammar took more work than `grammar.LIMITS` allows


NOT_FINITE, NO_TOKEN = Failure.NOT_FINITE.value, Failure.NO_TOKEN.value


class Vocabulary(Struct, frozen=True, tag=True, array_like=True):
    """What grammars are matched against. The server sends it once, before any request."""

    tokenizer_json: str  # a tokenizer.json, without padding or truncation
    eos_ids: tuple[int, ...]  # at least one; a grammar allows them all wherever it may end


class VocabularyLoaded(Struct, tag=True, array_like=True):
    """Each rank's answer to a `Vocabulary`. The scheduler passes it on once it has them all."""


class Pooling(enum.IntEnum):
    """How a prompt's final states, after the final norm, become one vector."""

    LAST_TOKEN = 1
    MEAN = 2
    WEIGHTED_MEAN = 3  # the n-th token weighs n


class Sampling(Struct, frozen=True, array_like=True):
    """How a request's tokens are drawn. Already validated; the defaults switch each option off."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # below the vocabulary size
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # uint64; the server draws one if the caller gave none
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0  # until this many are generated, no stop id can be drawn
    stop_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # how many alternatives; 0 reports the drawn token alone
    prompt_logprobs: bool = False
    logit_bias: tuple[tuple[int, float], ...] = ()  # an id, and what is added to its logit
    grammar: str = ""  # as llguidance serializes it; see wire/grammar.py
    first_scored: int = 1  # the position from which on `prompt_logprobs` are wanted
    pooling: Pooling | None = None  # asks for the prompt's embedding
    processed_logprobs: bool = False  # `logprobs` are of the distribution that is drawn from

    @property
    def first_read(self) -> int | None:
        """The position from which on the prompt's final states are needed, if not only its last."""
        if self.pooling and self.pooling is not Pooling.LAST_TOKEN:
            return 0
        return self.first_scored - 1 if self.prompt_logprobs else None


class Join(Struct, array_like=True):
    """A request takes a row. Whatever the row held before, its blocks included, is forgotten."""

    row: int
    tokens: bytes  # the prompt, and after a preemption the output so far
    prompt_len: int
    sampling: Sampling
    blocks: list[list[int]]  # by cache: the start of the row's block table, cached blocks first
    state_slot: int = RESERVED_BLOCK  # of its recurrent state. A run from position 0 resets that.
    adapter_slot: int = NO_ADAPTER


class Append(Struct, array_like=True):
    """Lengthens one of a row's block tables."""

    cache: int
    row: int
    blocks: list[int]


class Transfer(Struct, array_like=True):
    """Copies a KV block, or a recurrent state, from the device's pool to the host's, or back."""

    block: int
    host_block: int
    to_host: bool
    cache: int = 0  # an index into `Capacity.pools`


class StateCopy(Struct, array_like=True):
    """Takes a snapshot of a row's recurrent state, or starts a row from one."""

    source: int
    target: int


class Snapshot(Struct, array_like=True):
    """A run leaves its state in a slot on its way, after `length` tokens of its row."""

    row: int
    length: int
    slot: int


class Plan(Struct, tag=True, array_like=True):
    """One step. The worker applies the joins, appends the blocks, then computes the runs.

    Run i computes positions starts[i] .. starts[i] + counts[i] - 1 of rows[i]. If samples[i], it
    draws the next token into the row's token table, where the next plan may already read it.
    The runs are the step's batch. A long prompt takes a run in several steps (chunked prefill).
    A row has at most one run, decoding rows come first, and a plan has at least one run.
    Each layer writes the KV of all runs before any run reads it, so a row that joins may share
    blocks that this same plan writes.

    Block tables are indexed by position. In a cache with a window, a row no longer holds the blocks
    that are more than `blocks_behind` before the one in which its run starts. No plan says so.

    A plan with `slacks` is speculative. Each run then decodes, and verifies `drafts` more tokens.
    Where grammars force tokens, the worker may verify up to `max_forced` instead. The previous plan
    allowed a run slacks[i] drafts; it starts later than starts[i] by those accepted.

    The state copies are made in order, before the runs. `snapshots` lie inside the runs, and come
    in their order. In a model with recurrent states, accepted drafts never take a row's computed
    tokens past a multiple of `Capacity.snapshot_interval`.

    Transfers run in order, after the earlier plans and beside this one. A plan's transfers, if it
    has any, are one transfer group. The runs wait for the first `after_transfers` groups.
    """

    joins: list[Join] = []
    appends: list[Append] = []
    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    samples: list[bool] = []
    slacks: list[int] = []
    drafts: int = 0
    transfers: list[Transfer] = []
    after_transfers: int = 0
    state_copies: list[StateCopy] = []
    max_forced: int = 0
    lookup: bool = False  # n-grams make the drafts, in place of the worker's head or draft model
    promise: float = 0.0  # the tokens in a plain step's time that forced ones must beat, if any
    snapshots: list[Snapshot] = []

    @property
    def most_drafts(self) -> int:
        return max(self.drafts, self.max_forced)


class Logprobs(Struct, array_like=True):
    """For one position: the model's own, unless the row asked for processed ones."""

    chosen: float
    top_ids: list[int]
    top_values: list[float]


class Scored(NamedTuple):
    """A token of a prompt, and the one that the model found likeliest in its place."""

    logprob: float
    top_id: int
    top_logprob: float


class Result(Struct, tag=True, array_like=True):
    """The outcome of one plan. Results arrive in the order of their plans."""

    # Each run that samples gives its accepted drafts and one more token, which may be a Failure.
    tokens: list[int]
    counts: list[int]  # of tokens, for each such run in the plan's order; all 1 without drafts
    logprobs: dict[int, Logprobs] = {}  # by index in `tokens`, for the rows that asked
    # By row, for the rows that asked: of the prompt's tokens at positions start + 1 .. start +
    # count, from `first_scored` on and as far as the prompt goes.
    prompt_logprobs: dict[int, list[Scored]] = {}
    step_s: float = 0.0  # time on the device
    bytes_read: int = 0  # weights and KV that the step had to read, and states read and written
    catching_up: bool = False  # the draft model was reading histories, and made no real drafts
    transfers_done: int = 0  # transfer groups, since the start
    forced_drafts: int = 0  # for each row, in place of the plan's `drafts`
    # By row, for the rows that asked and whose prompt ends in this plan: packed native float32.
    embeddings: dict[int, bytes] = {}
    # By run, after a model's drafts: how many of its tokens n-grams would have drafted.
    foreseen: list[int] = []


class AttentionCosts(Struct, frozen=True, array_like=True):
    """In seconds, for all the layers that have one window."""

    window: int | None
    per_key: float  # for each token of KV that a decoding row reads
    per_pair: float  # for each token of a chunk, and each that it attends to
    # At least, for each token before a chunk: a small one waits for memory, or leaves SMs idle.
    per_chunk_key: float


class StepCosts(Struct, frozen=True, array_like=True):
    """A step's seconds are the sum of those of its tokens, its decoding rows and its chunks.

    The first are a table and not a line: reading the weights hides the work of a few tokens, more
    tokens reach more experts, and packed weights are widened from some size on.
    """

    sizes: tuple[int, ...]  # the totals of tokens that waste nothing, up to `max_batch_tokens`
    seconds: tuple[float, ...]  # for each of those, without attention; they never fall
    per_row: float  # for a decoding row's draw and recurrent state
    attention: tuple[AttentionCosts, ...]
    least_chunk: int  # a smaller one would hardly shorten a step

    def of_tokens(self, tokens: int) -> float:
        return self.seconds[bisect_left(self.sizes, tokens)]

    def of_decoding(self, starts: Sequence[int]) -> float:
        seconds = len(starts) * self.per_row
        for each in self.attention:
            seen = [min(start, each.window) for start in starts] if each.window else starts
            seconds += each.per_key * sum(seen)
        return seconds

    def of_chunk(self, start: int, count: int) -> float:
        seconds, end = 0.0, start + count
        for each in self.attention:
            window = each.window or end
            before = min(start, window)
            growing = min(end, window) - before  # the tokens that see more than the one before
            pairs = growing * (before + growing / 2) + (count - growing) * window
            seconds += max(each.per_chunk_key * before, each.per_pair * pairs)
        return seconds


def blocks_behind(window: int, block_size: int) -> int:
    """How many blocks before its own a token's window can reach into."""
    return ceil_div(window - 1, block_size)


class CacheSpec(Struct, frozen=True, array_like=True):
    """The KV of all layers that have one window. Each cache numbers its own blocks."""

    window: int | None  # None: it keeps every token
    blocks: int
    host_blocks: int = 0  # they are numbered from 0
    block_bytes: int = 0


class Capacity(Struct, frozen=True, tag=True, array_like=True):
    """The worker's first message: it is warm, and this is what it can hold."""

    vocab_size: int
    max_model_len: int
    max_running: int  # rows are 0 .. max_running - 1
    max_batch_tokens: int  # at least max_running
    block_size: int
    caches: tuple[CacheSpec, ...]  # the longest window first
    architecture: str = ""
    dtype: str = ""
    device: str = "cpu"  # "cpu", or the card's name
    gpu_uuid: str = ""  # as NVML spells it; empty on the CPU
    quantization: str = ""
    kv_cache_dtype: str = ""
    drafts: DraftLimits = DraftLimits()
    draft_costs: DraftCosts | None = None  # None: its only drafts are forced tokens
    states: CacheSpec | None = None  # of the recurrent layers; a block is one request's state
    snapshot_interval: int = SNAPSHOT_INTERVAL
    step_costs: StepCosts | None = None  # None: steps have no time limit
    hidden_size: int = 0
    has_head: bool = True  # without one, the tokens that it draws mean nothing
    snapshot_spacing: int | None = SNAPSHOT_SPACING  # None: it takes none inside a run

    @property
    def pools(self) -> tuple[CacheSpec, ...]:
        """The caches, and then the states."""
        return (*self.caches, self.states) if self.states else self.caches

    @property
    def kv_blocks(self) -> int:
        """What users know as the size of the KV pool."""
        return self.caches[0].blocks

    @property
    def max_sequence_len(self) -> int:
        """The most tokens, prompt and output together, that a lone request can reach."""
        # The last token is drawn but never computed, so it needs no KV.
        limits = (
            each.blocks * self.block_size + 1
            for each in self.caches
            if not each.window or each.blocks <= blocks_behind(each.window, self.block_size)
        )
        return min([self.max_model_len, *limits])


class Fatal(Struct, tag=True, array_like=True):
    """A process's last message: why the engine cannot go on, in one line."""

    reason: str


WorkerOrder = Vocabulary | Plan | WorkerCommand
WorkerMessage = Capacity | VocabularyLoaded | Result | Working | Obeyed | Fatal
