"""What the 4-bit copy of the output head costs a DFlash head in accepted drafts. It needs no GPU.

python -m tests.bench.draft_vocabulary FOLDER    # as tests.bench.heads.dflash saved it
"""

import sys
from pathlib import Path

import torch

from headrace.wire.plan import Sampling
from headrace.worker.backends.plain import ops
from headrace.worker.start import draft_heads
from tests.bench.heads.training import load_prompts
from tests.checkpoints import real_checkpoint
from tests.worker.drafting import FREE
from tests.worker.engine import Engine

_PROMPTS_OF_A_KIND, _MAX_TOKENS = 8, 40


def main(folder):
    draft_heads._small_vocabularies = lambda spec, _: (spec.vocab_size,)
    engine = Engine(real_checkpoint(), speculate=str(folder), max_model_len=256, max_running=8)
    head, rescore = engine.runner.forward.head, ops.rescore
    (copy,), exact = head.weights.small_heads, head.weights.head.dense
    rounded = copy.dense.clone()
    prompts = [each for kind in load_prompts(folder).values() for each in kind[:_PROMPTS_OF_A_KIND]]
    ways = {
        "the output head": (exact, rescore),
        "the copy alone": (rounded, lambda logits, *_: logits),
        "the copy, then exact rows": (rounded, rescore),
    }
    for temperature in (0, 0.7):
        samplings = [Sampling(temperature, seed=at, stop_ids=(2,)) for at in range(len(prompts))]
        for name, (weight, ops.rescore) in ways.items():
            copy.dense.copy_(weight)
            engine.forget(draft_costs=FREE)
            engine.generate(prompts, _MAX_TOKENS, samplings, depth=1)
            load = engine.scheduler.load()
            tokens = 1 + head.spec.drafts * load.accepted_tokens / load.draft_tokens
            print(f"temperature {temperature}, {name}: {tokens:.3f} tokens a step", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
