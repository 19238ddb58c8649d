"""Numbers that are not finite fail their own request, and leave nothing behind."""

import pytest

from headrace.wire.plan import Sampling
from tests.worker.engine import Engine
from tests.worker.overflow import (
    OVERFLOW,
    check_that_an_overflow_fails_alone,
    check_that_stale_slots_are_never_read,
)


@pytest.mark.parametrize("settings", [{}, {"speculate": "ngram"}, {"kv_offload_gib": 0.001}])
def test_an_overflow_fails_alone(tiny_folder, settings):
    def check(prompts, answers):
        clean = Engine(tiny_folder, kv_blocks=32).generate(prompts, 8)
        assert [each.tokens for each in answers] == [each.tokens for each in clean]

    engine = Engine(tiny_folder, kv_blocks=12, **settings)
    check_that_an_overflow_fails_alone(engine, check, prefix_len=40, neighbour_len=9)


def test_stale_slots_are_never_read(tiny_folder):
    check_that_stale_slots_are_never_read(Engine(tiny_folder, kv_blocks=32), [5, 40, 16])


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_an_answer_that_overflows_keeps_its_tokens_so_far(tiny_folder, speculate):
    engine = Engine(tiny_folder, kv_blocks=8, speculate=speculate)
    (whole,) = engine.generate([[1, 2, 3]], 9)
    assert whole.tokens[4] not in [1, 2, 3, OVERFLOW, *whole.tokens[:4]]
    engine.runner.forward.decoder.weights.embedding[whole.tokens[4]] = float("inf")
    (answer,) = engine.generate([[1, 2, 3]], 9, Sampling(logprobs=1))
    assert answer.failed and answer.tokens == whole.tokens[:5]
