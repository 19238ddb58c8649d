"""One request whose activations are not finite, among others that must not notice."""

import torch

from tests.worker.engine import random_prompts

OVERFLOW = 319  # no other prompt has this token


def check_that_an_overflow_fails_alone(engine, check, prefix_len, neighbour_len):
    """`check` gets the innocent prompts and their answers."""
    engine.runner.forward.decoder.weights.embedding[OVERFLOW] = torch.inf
    prefix, before, after, tail = random_prompts([prefix_len, neighbour_len, 7, 5], OVERFLOW)
    # The culprit spoils the prefix that it caches, and lies between two others in its step.
    prompts = [before, [*prefix, OVERFLOW, *tail], after, prefix + tail]
    first, culprit, *others = engine.generate(prompts, 8)
    assert culprit.failed and not culprit.tokens
    innocent, answers = [before, after, prefix + tail], [first, *others]
    # Later requests reuse its blocks, and look for its prefix.
    later = [tail, prefix + after, tail[:2]]
    answers += engine.generate(later, 8)
    assert [(each.failed, len(each.tokens)) for each in answers] == [(None, 8)] * 6
    check(innocent + later, answers)
    assert engine.scheduler.load().kv_usage == 0


def check_that_stale_slots_are_never_read(engine, lengths, **capacity):
    engine.forget(**capacity)
    prompts = random_prompts(lengths, OVERFLOW)
    expected = engine.generate(prompts, 20, every=2)
    engine.forget(**capacity)
    for pool in engine.pools:
        pool[:, 1:] = torch.nan
    engine.scheduler._isolate_or_fail = None  # a second try would hide the fault
    answers = engine.generate(prompts, 20, every=2)
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
