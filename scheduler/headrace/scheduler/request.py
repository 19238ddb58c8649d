"""One request as the scheduler sees it, and the states that it can be in."""

import copy
import enum
from array import array

from headrace.scheduler.acceptance import Acceptance
from headrace.wire.messages import Submit
from headrace.wire.plan import RESERVED_BLOCK, TOKEN_TYPECODE, Scored


class State(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()  # holds a row and blocks
    PREEMPTED = enum.auto()  # waits again, and keeps its output
    ENDED = enum.auto()  # finished, aborted or failed


_NEXT_STATES = {
    State.WAITING: {State.RUNNING, State.ENDED},
    State.RUNNING: {State.PREEMPTED, State.ENDED},
    State.PREEMPTED: {State.RUNNING, State.ENDED},
    State.ENDED: set(),
}


class Request:
    """`computed` and `known` count what has been planned, so they run ahead of `tokens`."""

    # With this many attributes, CPython would give each request a dict, and slow every step.
    __slots__ = (
        "acceptances", "adapter", "arrival", "block_keys", "blocks", "cache_salt", "clear_until",
        "computed", "context_len", "embedding", "forks", "group", "id", "isolated", "known", "live",
        "max_len", "owes_readout", "passes", "priority", "prompt_len", "prompt_logprobs",
        "published_blocks", "rank", "restored_blocks", "rolling_snapshot", "row", "sampling",
        "slack", "snapshots", "state", "state_slot", "stop_ids", "tokens",
    )  # fmt: skip

    def __init__(self, submit: Submit, arrival: int) -> None:
        self.id = submit.id
        self.sampling = submit.sampling
        self.stop_ids = frozenset(submit.sampling.stop_ids)
        self.cache_salt = submit.cache_salt
        self.adapter = submit.adapter
        self.group = submit.group
        self.arrival = arrival
        self.priority = submit.priority
        self.rank: tuple[float, int] = (submit.priority, arrival)  # lower runs first
        self.state = State.WAITING
        self.live = True  # not ended; quicker to test than `state`

        self.tokens = array(TOKEN_TYPECODE, submit.prompt)  # the prompt, then confirmed output
        self.prompt_len = len(self.tokens)
        # Of the part that later prompts are likely to repeat, which a scored continuation is not.
        first_scored = submit.sampling.first_scored
        self.context_len = first_scored if first_scored > 1 else self.prompt_len
        self.max_len = self.prompt_len + submit.max_tokens
        self.known = self.prompt_len  # tokens in the worker's table
        self.computed = 0  # tokens that have KV
        # Below this position it decodes with no new block and no ending, so nothing is checked.
        self.clear_until = 0
        # What is read out of its prompt is reported with its first token.
        self.owes_readout = submit.sampling.prompt_logprobs or bool(submit.sampling.pooling)
        self.prompt_logprobs: list[Scored] = []
        self.embedding = b""
        self.slack = 0  # drafts in flight; each that is accepted adds to `computed` and `known`
        self.acceptances: tuple[Acceptance, ...] = ()  # of the drafter, and of n-grams beside it
        self.passes = 0  # steps in a row in which other prompts took its share

        self.row = -1  # it has one only while it runs
        self.blocks: list[list[int]] = []  # a block table for each cache, while it holds blocks
        self.block_keys: list[bytes] = []  # of the first full blocks; they outlive a preemption
        self.published_blocks = 0
        self.restored_blocks: set[int] = set()  # the indices of those that came from the host
        # Lengths in blocks at which other prompts are likely to part from this one.
        self.forks: tuple[int, ...] = ()
        self.state_slot = RESERVED_BLOCK  # of its recurrent state, while it runs
        # Lengths in blocks: its hit and the forks that it was cut at; its rolling snapshot.
        self.snapshots: list[int] = []
        self.rolling_snapshot = 0
        # An isolated request shares no KV and no step's prompt work, and takes no drafts.
        self.isolated = False

    @property
    def lacking(self) -> int:
        return self.known - self.computed

    @property
    def is_reading(self) -> bool:
        """Its prompt, or after a preemption its history."""
        return not self.prompt_len <= self.computed == self.known - 1

    @property
    def reusable(self) -> int:
        """The most tokens that a hit may cover. Cached KV gives no final states."""
        first_read = self.sampling.first_read
        return len(self.tokens) - 1 if first_read is None else first_read

    @property
    def has_token_in_flight(self) -> bool:
        return self.known > len(self.tokens)

    def isolated_copy(self) -> "Request":
        """Goes on from the confirmed tokens. Plans in flight still belong to the ended one."""
        again = copy.copy(self)
        again.state, again.live, again.isolated = State.PREEMPTED, True, True
        again.known, again.slack = len(self.tokens), 0
        again.prompt_logprobs = []
        return again

    def move_to(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.state.name} cannot become {state.name}"
        self.state = state
        self.live = bool(_NEXT_STATES[state])
