"""What the server and the scheduler say to each other."""

import enum

from msgspec import Struct

from headrace.wire.adapters import Adapter
from headrace.wire.commands import Command, Outcome, Working
from headrace.wire.plan import (
    Capacity,
    Failure,
    Fatal,
    Logprobs,
    Sampling,
    Scored,
    Vocabulary,
    VocabularyLoaded,
)


class Submit(Struct, tag=True, array_like=True):
    """An admitted request. The prompt and `max_tokens` fit `Capacity.max_sequence_len`."""

    id: int  # made by the server, never reused
    prompt: bytes  # packed token ids, at least one
    max_tokens: int
    sampling: Sampling
    priority: int = 0  # lower runs first
    cache_salt: str = ""
    group: int = 0  # if its prompt has several samples, the id of the first
    adapter: Adapter | None = None


class Abort(Struct, tag=True, array_like=True):
    """Ends a request, with no event in reply. An id that has already ended is ignored."""

    id: int


class Ending(enum.IntEnum):
    STOP = 1  # the last token is a stop id
    LENGTH = 2


class Events(Struct, array_like=True):
    """What happened to requests, by id. Read the fields in order."""

    started: dict[int, int] = {}  # left the queue for the first time, with so many cached tokens
    # They come with the request's first token: one for each prompt token from `first_scored` on.
    prompt_logprobs: dict[int, list[Scored]] = {}
    ids: list[int] = []  # request ids[i] gets the next counts[i] of `tokens`, at least one
    counts: list[int] = []
    tokens: list[int] = []
    logprobs: dict[int, Logprobs] = {}  # by index in `tokens`
    ended: dict[int, Ending] = {}  # the last of its `tokens` ended it
    failed: dict[int, Failure] = {}
    embeddings: dict[int, bytes] = {}  # as in `Result`; they too come with the first token


class Load(Struct, array_like=True):
    """The scheduler's gauges, and its counters since the start."""

    running: int = 0
    waiting: int = 0
    # The share of the fullest cache that live requests hold. Cached free blocks do not count.
    kv_usage: float = 0.0
    preemptions: int = 0
    cache_queried_tokens: int = 0
    cache_hit_tokens: int = 0
    host_hit_tokens: int = 0  # the part of `cache_hit_tokens` that came from the host
    host_usage: float = 0.0  # of the fullest cache's host blocks
    saved_bytes: int = 0
    restored_bytes: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    state_usage: float = 0.0  # the share of the recurrent states' slots that live requests hold
    snapshots: int = 0  # on the device
    snapshot_missed_tokens: int = 0  # they had cached KV, but were computed for lack of a snapshot


class StepStats(Struct, array_like=True):
    requests: int
    tokens: int
    step_s: float  # on the device
    scheduler_s: float  # planning, sending, receiving and committing
    bytes_read: int


class Report(Struct, tag=True, array_like=True):
    """Sent after every step, and whenever events or the load change without one."""

    events: Events
    load: Load
    step: StepStats | None = None


ServerMessage = Vocabulary | Submit | Abort | Command
SchedulerMessage = Capacity | VocabularyLoaded | Report | Working | Outcome | Fatal
