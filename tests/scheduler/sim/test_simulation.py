"""The scheduler's core over thousands of seeds, and proof that the seeds can find a fault."""

import os
from collections import Counter
from collections.abc import Callable
from itertools import product

import pytest

from headrace.scheduler import speculation
from headrace.scheduler.core import Scheduler
from headrace.scheduler.kv import keys, manager
from headrace.scheduler.kv.host_cache import HostCache
from headrace.scheduler.kv.manager import KvManager
from headrace.scheduler.kv.pool import BlockPool
from headrace.scheduler.request import Request, State
from headrace.scheduler.speculation import Speculation
from headrace.wire.messages import Events
from headrace.wire.plan import Transfer
from tests.scheduler.sim.simulation import simulate

SEEDS = int(os.environ.get("HEADRACE_SIM_SEEDS", "3000"))


@pytest.fixture(autouse=True)
def restore_in_pieces_of_the_simulations_size(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(manager, "_RESTORES_AT_ONCE", 2)


def test_every_request_gets_its_own_answer_and_gives_everything_back() -> None:
    seeds_with: Counter[str] = Counter()
    for seed in range(SEEDS):
        try:
            seeds_with.update(simulate(seed).keys())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    # The seeds prove little unless they keep reaching the hard cases.
    hard_cases = ["depth 1", "depth 2", "chunk", "preemption", "cache_hit", "STOP", "LENGTH"]
    hard_cases += [f"abort {when}" for when in ("in the queue", "in prefill", "in decode")]
    hard_cases += ["accepted", "rejected", "restored", "failed"]
    assert [case for case in hard_cases if seeds_with[case] < SEEDS / 10] == []
    rare_cases = [*product(["abort", "preemption"], ["behind drafts", "amid transfers"])]
    rare_cases.append(("overflow", "behind drafts"))
    assert [case for case in rare_cases if seeds_with[" ".join(case)] < SEEDS / 100] == []


def test_a_seed_replays_exactly() -> None:
    assert [simulate(seed) for seed in range(20)] == [simulate(seed) for seed in range(20)]


def ignore_the_salt(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(keys, "_root_key", lambda salt: b"")


def key_blocks_without_their_prefix(patch: pytest.MonkeyPatch) -> None:
    def own_tokens(request: Request, size: int, start: int, stop: int) -> list[bytes]:
        salt = request.cache_salt.encode()
        return [
            salt + request.tokens[i * size : (i + 1) * size].tobytes() for i in range(start, stop)
        ]

    patch.setattr(manager, "block_keys", own_tokens)


def publish_blocks_that_are_not_planned_yet(patch: pytest.MonkeyPatch) -> None:
    publish = KvManager.publish

    def publish_early(self: KvManager, request: Request) -> None:
        computed = request.computed
        if request.state is State.RUNNING:
            request.computed = max(computed, request.prompt_len)
        publish(self, request)
        request.computed = computed

    patch.setattr(KvManager, "publish", publish_early)


def leave_evicted_blocks_in_the_cache(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(BlockPool, "_evict", lambda self: self._evictable.popitem(last=False)[0])


def rejoin_while_a_token_is_in_flight(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Request, "has_token_in_flight", False)


def leak_a_block_on_preemption(patch: pytest.MonkeyPatch) -> None:
    preempt = Scheduler._preempt

    def preempt_and_leak(self: Scheduler, request: Request) -> None:
        self._kv._pool.share(request.blocks[-1:])
        preempt(self, request)

    patch.setattr(Scheduler, "_preempt", preempt_and_leak)


def count_rejected_drafts_as_computed(patch: pytest.MonkeyPatch) -> None:
    advance = Speculation._advance
    patch.setattr(
        Speculation, "_advance", lambda self, r, drafts, _: advance(self, r, drafts, drafts)
    )


def allocate_as_if_no_draft_were_in_flight(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(speculation, "_longest", lambda request, drafts: request.known + drafts)


def reuse_a_block_that_is_being_saved(patch: pytest.MonkeyPatch) -> None:
    forget_transfers(patch, to_host=True)


def read_a_block_that_is_being_restored(patch: pytest.MonkeyPatch) -> None:
    forget_transfers(patch, to_host=False)


def forget_transfers(patch: pytest.MonkeyPatch, to_host: bool) -> None:
    copy = HostCache._copy

    def copy_unnoticed(self: HostCache, transfer: Transfer) -> None:
        before = self._last_group_of[transfer.block]
        copy(self, transfer)
        if transfer.to_host == to_host:
            self._last_group_of[transfer.block] = before

    patch.setattr(HostCache, "_copy", copy_unnoticed)


def fail_without_a_second_try(patch: pytest.MonkeyPatch) -> None:
    isolate = Scheduler._isolate_or_fail

    def fail(self: Scheduler, request: Request, events: Events) -> None:
        request.isolated = True
        isolate(self, request, events)

    patch.setattr(Scheduler, "_isolate_or_fail", fail)


@pytest.mark.parametrize(
    "plant",
    [
        ignore_the_salt,
        key_blocks_without_their_prefix,
        publish_blocks_that_are_not_planned_yet,
        leave_evicted_blocks_in_the_cache,
        rejoin_while_a_token_is_in_flight,
        leak_a_block_on_preemption,
        count_rejected_drafts_as_computed,
        allocate_as_if_no_draft_were_in_flight,
        reuse_a_block_that_is_being_saved,
        read_a_block_that_is_being_restored,
        fail_without_a_second_try,
    ],
)
def test_a_planted_fault_is_caught(
    plant: Callable[[pytest.MonkeyPatch], None], monkeypatch: pytest.MonkeyPatch
) -> None:
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):  # the pool may trip over it first
        for seed in range(3000):
            simulate(seed)
