"""Compares a trained head's tokens a step in Headrace with the reference's, on held-out prompts.

python -m tests.bench.heads.compare FOLDER    # as tests.bench.heads.dflash or .mtp saved it

It fails if a figure is over 3% from the reference's, if an answer is not plain decoding's, or if
the head gets under 1.5 tokens a step on the first kind of prompts, which is like its training's.
"""

import argparse
import functools
import sys
from functools import partial
from pathlib import Path

from headrace.client import Client
from tests import heads
from tests.bench.heads.training import DEVICE, load_prompts
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served

MTP_DRAFTS, TOLERANCE, LEAST_TOKENS_A_STEP = 3, 0.03, 1.5
_MAX_TOKENS, _PASSES = 64, ("cold", "cached")
_ACCEPTED = "spec_decode_num_accepted_tokens_total"
_LOOP = 6  # tokens in a row that an answer has had before
_COMPARED = 6  # tokens, as in --speculate ngram


def main(folder, most, reference_only, **flags):
    is_mtp = (folder / "tokenizer.json").exists()
    target = folder if is_mtp else real_checkpoint()
    model = heads.load_model(target, DEVICE)
    head = (heads.MtpHead if is_mtp else heads.DFlashHead).load(folder, model)
    count = MTP_DRAFTS if is_mtp else head.block_size - 1
    serve = partial(Served, target, max_model_len=256, max_running=16, kv_blocks=512, **flags)

    with serve() as server, Client(server.target) as client:
        answered = {kind: _answer(client, it[:most]) for kind, it in load_prompts(folder).items()}

    @functools.cache
    def steps(drafter, prompt, answer):
        return len(heads.accepted_drafts(drafter([*prompt, *answer]), prompt, answer, count))

    reference, cases = partial(head.drafter, model), {}
    print(f"Tokens a step, with {count} drafts in each")
    for kind, whole in answered.items():
        cut = [(prompt, _before_loop(answer)) for prompt, answer in whole]
        for name, pairs in [("whole answers", whole), ("cut before any loop", cut)]:
            ours, ngrams = ([steps(by, *pair) for pair in pairs] for by in (reference, _ngrams))
            print(
                f"{kind}, {name} ({_tokens(pairs)} tokens in {len(pairs)}): the reference "
                f"{_tokens(pairs) / sum(ours):.3f}, n-grams {_tokens(pairs) / sum(ngrams):.3f}",
                flush=True,
            )
        cases[kind] = cut, [steps(reference, *pair) for pair in cut]
    if reference_only:
        return True

    source = "mtp" if is_mtp else folder
    with serve(speculate=source, worker="tests.bench.heads.free_drafts") as server:
        results = []
        for index, (kind, (pairs, expected)) in enumerate(cases.items()):
            least = 1 if index else LEAST_TOKENS_A_STEP
            # Each is sent again at once, before other prompts push it out of the cache.
            twice = [
                [_send(server, f"{kind} {at}", *pair) for _ in _PASSES]
                for at, pair in enumerate(pairs)
            ]
            for cache, outcomes in zip(_PASSES, zip(*twice, strict=True), strict=True):
                results.append(_check(kind, cache, outcomes, _tokens(pairs), expected, least))
    return all(results)


def _answer(client, prompts):
    answers = client.generate_many(prompts, temperature=0, max_tokens=_MAX_TOKENS)
    return [((*p,), (*a.token_ids,)) for p, a in zip(prompts, answers, strict=True)]


def _before_loop(answer):
    """A small model repeats itself, and any drafter foresees that."""
    stretches = [answer[at : at + _LOOP] for at in range(len(answer) - _LOOP + 1)]
    return next((answer[:at] for at, it in enumerate(stretches) if it in stretches[:at]), answer)


def _tokens(pairs):
    """Those that steps give: an answer's first comes from reading its prompt."""
    return sum(len(answer) - 1 for _, answer in pairs)


def _ngrams(tokens):
    def drafts(length, count):
        def likeness(at):
            backs = range(_COMPARED)
            return [back <= at and tokens[at - back] == tokens[last - back] for back in backs], at

        last = length - 1
        match = max(range(last), key=likeness)
        return [tokens[match + 1 + ahead % (last - match)] for ahead in range(count)]

    return drafts


def _send(server, salt, prompt, answer):
    """The steps that it takes, the tokens that it finds cached, and whether it gives `answer`."""
    before = server.metric(_ACCEPTED)
    with Client(server.target) as client:
        served = client.generate([*prompt], max_tokens=len(answer), cache_salt=salt, temperature=0)
    server.wait_until_idle()
    steps = len(served.token_ids) - 1 - round(server.metric(_ACCEPTED) - before)
    return steps, served.usage.cached_tokens, (*served.token_ids,) == answer


def _check(kind, cache, outcomes, tokens, expected, least):
    steps, cached, equal = zip(*outcomes, strict=True)
    ratio = sum(expected) / sum(steps)
    alike = sum(ours == theirs for ours, theirs in zip(steps, expected, strict=True))
    print(
        f"{kind}, {cache} ({sum(cached)} tokens from the cache): "
        f"Headrace {tokens / sum(steps):.3f}, "
        f"{ratio - 1:+.1%}. Of {len(steps)} answers, {sum(equal)} are plain decoding's, "
        f"and {alike} take as many steps as the reference.",
        flush=True,
    )
    is_cache_right = all(cached) if cache == "cached" else not any(cached)
    accepts_enough = abs(ratio - 1) <= TOLERANCE and tokens >= least * sum(steps)
    return accepts_enough and all(equal) and is_cache_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--most", type=int, help="prompts of each kind (default: all)")
    parser.add_argument("--reference-only", action="store_true", help="do not serve the head")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", help="16 bits may round an answer another way")
    sys.exit(not main(**vars(parser.parse_args())))
