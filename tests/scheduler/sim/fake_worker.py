"""A worker without tensors. It holds plans to their contract, and its "KV" is token ids.

A slot holds its token and a digest of everything before it, salt and adapter included, as real KV
depends on all of them. So a row that reads a stale, foreign or unwritten slot is caught at once.
Transfers happen at any time that the contract allows. A run reads all that its window covers, in
every cache, and a block is wiped whenever it is lent, so one that is freed too early is missed.

A recurrent state is a digest too, into which runs fold their tokens. So it equals the history's own
only if each token has entered it exactly once.

The token OVERFLOW spreads as NaN does: to its whole chunk, to the chunk before it in the step, and
to all that is computed from those. Now and then a rejected draft overflows too.

A grammar is a number: the length at which it leaves no token.
"""

import random
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from headrace.wire.adapters import NO_ADAPTER
from headrace.wire.drafts import MAX_FORCED_ROWS
from headrace.wire.plan import (
    NOT_FINITE,
    RESERVED_BLOCK,
    TOKEN_TYPECODE,
    Capacity,
    Failure,
    Join,
    Logprobs,
    Plan,
    Pooling,
    Result,
    Sampling,
    Scored,
    Transfer,
)
from tests.scheduler.sim.fake_head import FakeHead

Slot = tuple[int, int]  # token, digest of the history up to it
REJECTED = (-1, -1)
SPOILED = (-2, -2)
STALE = (-3, -3)
OVERFLOW = 99


def extend(history: list[Slot], token: int, salt: int) -> None:
    history.append((token, hash((history[-1][1] if history else salt, token))))


def draw(last: Slot, vocab_size: int) -> int:
    """Greedy, so that equal prompts give equal answers and generated blocks get shared too."""
    return (last[1] >> 8) % vocab_size


def logprob(slot: Slot) -> float:
    return -float(slot[1] % 1000)


def scored(slot: Slot) -> Scored:
    return Scored(logprob(slot), slot[0], 0.0)


def embedding(last: Slot) -> bytes:
    return repr(last).encode()


@dataclass
class Row:
    history: list[Slot]
    prompt_len: int
    sampling: Sampling
    blocks: list[list[int]]  # by cache
    computed: int
    state_slot: int
    adapter_slot: int
    root: int  # of its digests
    drafts: int = 0  # the most that its last step could have had
    accepted: int = 0
    pooled: int = 0  # the states in its mean so far


class FakeWorker:
    """`salt_of` and `max_len_of` look a request up by its seed: plans do not carry either."""

    def __init__(
        self,
        capacity: Capacity,
        salt_of: Callable[[int], int],
        max_len_of: Callable[[int], int],
        rng: random.Random,
    ) -> None:
        self._random = rng
        self._acceptance = rng.choice([0.2, 0.7, 0.95])
        self._haste = rng.choice([0, 0.3, 0.8])  # of transfers
        self._groups: deque[list[Transfer]] = deque()
        self._transfers_done = 0
        self._host: dict[tuple[int, int], list[Slot]] = {}  # by pool and host block
        self._capacity = capacity
        self._salt_of = salt_of
        self._max_len_of = max_len_of
        self._rows: dict[int, Row] = {}
        self.adapters = {NO_ADAPTER: 0}  # by slot, a number that stands for its factors
        # A state is stored as a block of one slot.
        self._pools: list[dict[int, list[Slot]]] = [defaultdict(list) for _ in capacity.pools]
        self._kv = self._pools[: len(capacity.caches)]
        self._states = self._pools[-1] if capacity.states else None
        has_head = capacity.draft_costs and capacity.draft_costs.offers_lookup
        self.head = FakeHead(capacity) if has_head else None

    def run(self, plan: Plan) -> Result:
        self._check_shape(plan)
        if plan.transfers:
            self._groups.append(plan.transfers)
        self._transfer(at_least_to=plan.after_transfers)
        for join in plan.joins:
            self._join(join, start=plan.starts[plan.rows.index(join.row)])
        for each in plan.appends:
            self._rows[each.row].blocks[each.cache] += each.blocks
            self._wipe(each.cache, each.blocks)
        for copy in plan.state_copies:
            assert self._states is not None
            self._check_slots([copy.source, copy.target])
            self._states[copy.target] = [*self._states[copy.source]]
        if self._states is not None:
            own = [self._rows[row].state_slot for row in plan.rows]
            self._check_slots(own + [each.slot for each in plan.snapshots])
        result = self._verify(plan) if plan.slacks else self._compute(plan)
        self._transfer(at_least_to=0)
        result.transfers_done = self._transfers_done
        return result

    @property
    def has_transfers_in_flight(self) -> bool:
        return bool(self._groups)

    def change_weights(self) -> None:
        """Whatever was computed before is wrong from now on."""
        self._transfer(at_least_to=self._transfers_done + len(self._groups))
        for blocks in [*self._pools, self._host]:
            for block in blocks.values():
                block[:] = [STALE] * len(block)

    def _transfer(self, at_least_to: int) -> None:
        while self._transfers_done < at_least_to or (
            self._groups and self._random.random() < self._haste
        ):
            for each in self._groups.popleft():
                kv, size = self._pools[each.cache], self._capacity.pools[each.cache].host_blocks
                assert 0 <= each.host_block < size, "outside the host's pool"
                if self.head and not each.cache:
                    self.head.transfer(each)
                if each.to_host:
                    self._host[each.cache, each.host_block] = [*kv[each.block]]
                else:
                    kv[each.block] = [*self._host[each.cache, each.host_block]]
            self._transfers_done += 1

    def _verify(self, plan: Plan) -> Result:
        limits = self._capacity.drafts
        assert not plan.joins and {plan.drafts, plan.max_forced} <= {*limits.all_counts}
        assert self.head if plan.lookup else plan.drafts in (0, *limits.counts), "nobody makes them"
        shape = limits.padded(len(plan.rows)), 1 + plan.most_drafts
        assert shape in limits.shapes(), "a step has no graph"
        assert len(plan.rows) * (1 + plan.most_drafts) <= self._capacity.max_batch_tokens
        assert self._capacity.draft_costs or not plan.drafts, "drafts without a source"
        assert not plan.snapshots
        result = Result([], [])
        if plan.max_forced:
            assert len(plan.rows) <= MAX_FORCED_ROWS
            assert all(self._rows[row].sampling.grammar for row in plan.rows), "a free row pays"
            counts = [n for n in limits.all_counts if plan.drafts <= n <= plan.max_forced]
            result.forced_drafts = self._random.choice([0, *counts])
        drafts = result.forced_drafts or plan.drafts
        by_head = plan.drafts and not (plan.lookup or result.forced_drafts)
        for index, start, slack in zip(plan.rows, plan.starts, plan.slacks, strict=True):
            row = self._rows[index]
            assert slack in (0, row.drafts), "the slack is not that of the row's last step"
            furthest = start + slack + plan.most_drafts
            assert furthest + 2 <= self._capacity.max_model_len, "past the token table"
            slots = min(map(len, row.blocks)) * self._capacity.block_size
            assert furthest < slots, "a draft has no slot"
            start += row.accepted if slack else 0
            row.drafts, row.accepted = plan.most_drafts, 0
            if self.head and by_head:
                self.head.draft(index, row.blocks[0], row.history, drafts)
                result.foreseen.append(int(self._random.random() < self._acceptance))
            most = drafts
            if row.sampling.grammar:
                most = min(most, max(0, int(row.sampling.grammar) - start - 1))
            if self._states is not None:
                most = min(most, -(start + 1) % self._capacity.snapshot_interval)
            while row.accepted < most and self._random.random() < self._acceptance:
                row.accepted += 1
            for position in range(start, start + 1 + row.accepted):
                self._write(row, position, 1)
                self._read(index, position, True, result)
            for position in range(row.computed, start + 1 + drafts):
                self._store(row, position, REJECTED)
            self._follow(index, start)
            result.counts.append(1 + row.accepted)
            if row.accepted < drafts and self._random.random() < 0.03:
                index, offset = divmod(row.computed - 1, self._capacity.block_size)
                for kv, table in zip(self._kv, row.blocks, strict=True):
                    kv[table[index]][offset] = SPOILED
                result.tokens[-1] = NOT_FINITE
        return result

    def _compute(self, plan: Plan) -> Result:
        runs = list(zip(plan.rows, plan.starts, plan.counts, plan.samples, strict=True))
        overflows = [
            any(token == OVERFLOW for token, _ in self._rows[row].history[start : start + count])
            for row, start, count, _ in runs
        ]
        for index, (row, start, count, _) in enumerate(runs):
            spoiled = any(overflows[index : index + (2 if count > 1 else 1)])
            self._write(self._rows[row], start, count, spoiled)
        self._leave_snapshots(plan)
        result = Result([], [1] * sum(plan.samples))
        for row, start, _, samples in runs:
            self._read(row, start, samples, result)
            self._follow(row, start)
            longest = self._max_len_of(self._rows[row].sampling.seed)
            assert len(self._rows[row].history) <= longest, "past max_tokens"
        return result

    def _leave_snapshots(self, plan: Plan) -> None:
        """A run's state has been checked at its end, so it was right on the way."""
        runs, reached = [plan.rows.index(each.row) for each in plan.snapshots], [*plan.starts]
        assert runs == sorted(runs), "snapshots come in the order of their runs"
        for run, each in zip(runs, plan.snapshots, strict=True):
            row, spacing = self._rows[each.row], self._capacity.snapshot_spacing
            assert spacing and self._states is not None, "the worker takes none inside a run"
            assert reached[run] + spacing <= each.length < row.computed
            reached[run], spoiled = each.length, self._states[row.state_slot] == [SPOILED]
            self._states[each.slot] = [SPOILED if spoiled else row.history[each.length - 1]]

    def _follow(self, index: int, start: int) -> None:
        if self.head:
            row = self._rows[index]
            self.head.follow(index, row.blocks[0], row.history, range(start, row.computed))

    def _check_shape(self, plan: Plan) -> None:
        assert plan.rows and min(plan.counts) > 0, "an empty plan or run"
        assert len(set(plan.rows)) == len(plan.rows), "a row runs twice"
        assert 0 <= min(plan.rows) <= max(plan.rows) < self._capacity.max_running
        assert sum(plan.counts) <= self._capacity.max_batch_tokens, "over the token budget"
        joined = {join.row for join in plan.joins}
        decoding = [
            row not in joined and count == 1 and samples
            for row, count, samples in zip(plan.rows, plan.counts, plan.samples, strict=True)
        ]
        assert decoding == sorted(decoding, reverse=True), "decoding rows come first"

    def _check_slots(self, slots: list[int]) -> None:
        assert len(set(slots)) == len(slots), "a state is used twice"
        assert RESERVED_BLOCK < min(slots) <= max(slots) <= self._capacity.pools[-1].blocks

    def _join(self, join: Join, start: int) -> None:
        history: list[Slot] = []
        root = self._root(join.sampling, join.adapter_slot)
        for token in array(TOKEN_TYPECODE, join.tokens):
            extend(history, token, root)
        tables = [[*table] for table in join.blocks]
        self._rows[join.row] = Row(
            history,
            join.prompt_len,
            join.sampling,
            tables,
            start,
            join.state_slot,
            join.adapter_slot,
            root,
        )
        if self.head:
            self.head.join(join.row, start)
        for cache, table in enumerate(tables):
            self._wipe(cache, table[start // self._capacity.block_size :])

    def _root(self, sampling: Sampling, adapter_slot: int) -> int:
        return self._salt_of(sampling.seed) + self.adapters[adapter_slot]

    def _wipe(self, cache: int, blocks: list[int]) -> None:
        """A block that is lent anew holds nothing, so nobody can be right by luck."""
        for block in blocks:
            size = self._capacity.caches[cache].blocks
            assert RESERVED_BLOCK < block <= size, "a block outside the pool"
            self._kv[cache][block] = []
            if self.head and not cache:
                self.head.wipe(block)

    def _write(self, row: Row, start: int, count: int, spoiled: bool = False) -> None:
        assert start == row.computed, "a position is skipped or computed twice"
        assert start + count <= len(row.history), "a token is computed before it exists"
        assert row.root == self._root(row.sampling, row.adapter_slot), "an adapter changes midway"
        spoiled = spoiled or any(SPOILED in seen for _, seen in self._attended(row, start))
        if self._states is not None:
            spoiled = self._fold(self._states, row, start, count, spoiled)
        for position in range(start, start + count):
            self._store(row, position, SPOILED if spoiled else row.history[position])
        row.computed += count

    def _fold(
        self, states: dict[int, list[Slot]], row: Row, start: int, count: int, spoiled: bool
    ) -> bool:
        """Returns whether the state is spoiled now."""
        state = states[row.state_slot] if start else []
        spoiled = spoiled or state == [SPOILED]
        for token, _ in row.history[start : start + count]:
            extend(state, token, row.root)
        own = state[-1] == row.history[start + count - 1]
        assert own or state[0] == SPOILED, "a state is not that of the row's own tokens, each once"
        states[row.state_slot] = [SPOILED if spoiled else state[-1]]
        return spoiled

    def _store(self, row: Row, position: int, slot: Slot) -> None:
        index, offset = divmod(position, self._capacity.block_size)
        for kv, table in zip(self._kv, row.blocks, strict=True):
            assert index < len(table) and table[index] != RESERVED_BLOCK, "a token has no slot"
            block = kv[table[index]]
            assert len(block) >= offset, "a slot is skipped"
            assert block[offset : offset + 1] in ([], [REJECTED]), "a slot is overwritten"
            block[offset : offset + 1] = [slot]

    def _attended(self, row: Row, start: int) -> Iterator[tuple[int, list[Slot]]]:
        """For each cache, the blocks that a run from `start` on reads: their position and slots."""
        size = self._capacity.block_size
        for cache, kv, table in zip(self._capacity.caches, self._kv, row.blocks, strict=True):
            first = max(0, start + 1 - cache.window) // size if cache.window else 0
            yield first * size, [s for block in table[first:] for s in kv[block] if s != REJECTED]

    def _read(self, index: int, start: int, samples: bool, result: Result) -> None:
        row, spoiled = self._rows[index], False
        for first, seen in self._attended(row, start):
            own = row.history[first : row.computed]
            if SPOILED in seen and len(seen) == len(own):
                spoiled = True
                seen = [own[at] if slot == SPOILED else slot for at, slot in enumerate(seen)]
            assert seen == own, "a row reads KV that is not its own history"
        assert samples == (row.computed == len(row.history)), "only the last token samples"
        if row.sampling.prompt_logprobs:
            first = max(start + 1, row.sampling.first_scored)
            if following := row.history[first : min(row.computed + 1, row.prompt_len)]:
                result.prompt_logprobs[index] = [*map(scored, following)]
        if row.sampling.pooling and start < row.prompt_len:
            if row.sampling.pooling is Pooling.MEAN:
                assert start == row.pooled, "a mean lacks some of its states"
                row.pooled = row.computed
            if row.computed == row.prompt_len:
                result.embeddings[index] = embedding(row.history[row.prompt_len - 1])
        if samples:
            token = draw(row.history[-1], self._capacity.vocab_size)
            if spoiled:
                token = NOT_FINITE
            elif row.sampling.grammar == str(len(row.history)):
                token = Failure.NO_TOKEN
            extend(row.history, max(token, 0), 0)
            result.tokens.append(token)
            if row.sampling.logprobs is not None:
                result.logprobs[len(result.tokens) - 1] = Logprobs(logprob(row.history[-1]), [], [])
