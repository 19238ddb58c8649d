import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from headrace.worker.base.batch import Batch, Kind, Limits, offsets
from headrace.worker.kernels.attention.work import _count_parts
from headrace.worker.step.sharing import shared_prefixes, with_sharing
from tests.checkpoints import tiny_checkpoint
from tests.worker.engine import (
    Engine,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)


def batch_of(tables, lengths):
    lengths = np.array(lengths, np.int32)
    starts = offsets(np.array([len(table) for table in tables], np.int32))
    blocks = np.concatenate(tables).astype(np.int32)
    return Batch(Kind.DECODE, len(tables), 0 * lengths + 1, lengths, starts, blocks, lengths)


def test_a_group_shares_all_of_its_common_blocks_and_only_if_that_pays():
    tables = [[*range(100), 200 + run] for run in range(3)] + [[*range(300, 401)]]
    batch = batch_of(tables, [1605] * 4)
    ((runs, tokens),) = shared_prefixes(batch, 16, least_saving=3200)
    assert (runs.tolist(), tokens) == ([0, 1, 2], 1600)
    assert shared_prefixes(batch, 16, least_saving=3201) == ()


def test_runs_that_hold_different_copies_of_their_first_block_share_nothing():
    tables = [[first, *range(10, 110)] for first in (1, 2)] + [[*range(300, 401)]] * 2
    ((runs, tokens),) = shared_prefixes(batch_of(tables, [1605] * 4), 16, least_saving=1)
    assert (runs.tolist(), tokens) == ([2, 3], 1600)


def test_in_any_tree_of_prefixes_what_is_shared_is_equal_and_already_written():
    draw, groups = random.Random(0), 0
    for _ in range(300):
        tables = [[]]
        for run in range(1, draw.randint(3, 12)):
            kept = draw.choice(tables)[:-1][: draw.randrange(150)]
            tables.append(kept + [1000 * run + at for at in range(draw.randint(1, 60))])
        tables = tables[1:]
        # Of a block that two requests computed, each holds its own copy.
        twin = draw.choice(tables)
        twin[draw.randrange(min(len(twin), 20))] = 999
        lengths = [16 * len(table) - draw.randrange(16) for table in tables]
        prefixes = shared_prefixes(batch_of(tables, lengths), 16, least_saving=1)
        readers = [run for runs, _ in prefixes for run in runs]
        assert len(readers) == len(set(readers))
        for runs, tokens in prefixes:
            assert len({tuple(tables[run][: tokens // 16]) for run in runs}) == 1
            assert all(256 <= tokens < lengths[run] for run in runs)
        groups += len(prefixes)
    assert groups > 100


def test_a_few_tokens_behind_a_long_history_become_runs_that_share_it(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path, max_position_embeddings=2200)
    engine, batches = Engine(folder, keep_logits=True, max_running=32, kv_blocks=160), []
    history, short, turn = random_prompts([2100, 9, 20], 320)
    engine.generate([history], 1)
    attention = engine.attention
    attention.least_shared_saving = 16384
    monkeypatch.setattr(
        attention, "prepare", lambda b, real=attention.prepare: real(b) or batches.append(b)
    )
    _, answer = engine.generate([short, history + turn], 4, every=1)
    (prefix,) = next(batch.shared for batch in batches if batch.shared)
    assert (len(prefix.runs), prefix.tokens) == (24, 2096)
    expected = reference_logits(reference_model(folder), history + turn, answer.tokens)
    assert relative_error(torch.stack(answer.logits), expected) < 1e-4


@pytest.mark.parametrize(("others_share", "kind"), [(0, Kind.SHARED), (1024, Kind.MIXED)])
def test_they_stay_a_chunk_if_a_longer_prefix_takes_the_sharing(others_share, kind):
    tables = [[*range(others_share), 2000 + run] for run in range(40)] + [[*range(3000, 3202)]]
    lengths = np.array([16 * len(table) for table in tables], np.int32)
    counts = np.array([1] * 40 + [32], np.int32)
    places = np.repeat(np.r_[lengths[:40] - 1, 3200:3232].astype(np.int32)[:, None], 3, axis=1)
    batch = replace(
        batch_of(tables, lengths), kind=Kind.MIXED, decodes=40, counts=counts, places=places
    )
    limits = Limits(max_model_len=1 << 15, max_running=256, max_batch_tokens=256, block_size=16)
    assert with_sharing([batch], limits, 16384)[0].kind is kind


def test_runs_of_nearly_one_length_are_all_cut():
    assert _count_parts(np.arange(8000, 8008, dtype=np.int32), 16, 64).tolist() == [2] * 8
    assert _count_parts(np.array([100, 130, 10], np.int32), 16, 64).tolist() == [1, 2, 1]
