"""Scores and embeddings against transformers', on a GPU if there is one, and else on the CPU."""

import pytest
import torch

from headrace.wire.plan import Pooling, Sampling
from tests.checkpoints import TINY, as_embedder, tiny_checkpoint, tiny_variant
from tests.gpu.cases import SHAPE
from tests.worker.devices import HAS_GPU
from tests.worker.engine import Engine, random_prompts, reference_model, relative_error

DEVICE, DTYPE, FIELDS = ("cuda", "bfloat16", SHAPE) if HAS_GPU else ("cpu", "float32", TINY)
VOCAB = FIELDS["vocab_size"]
# On a GPU, the longest prompts take a step without a graph, and a second one.
SCALE = 4 if HAS_GPU else 1
SETTINGS = {"max_running": 8, "kv_blocks": 600, "max_batch_tokens": 300 * SCALE}


class Reference:
    def __init__(self, folder):
        self.models = [reference_model(folder, each).to(DEVICE) for each in (torch.float32, "auto")]

    def states(self, prompt):
        """In float32, and in the checkpoint's own format."""
        ids = torch.tensor([prompt], device=DEVICE)
        return [each.model(ids).last_hidden_state[0].float().cpu() for each in self.models]

    def logprobs(self, prompt):
        ids = torch.tensor([prompt], device=DEVICE)
        return [each(ids).logits[0].float().log_softmax(dim=1).cpu() for each in self.models]


def check(ours, exact, theirs):
    """No further from float32 than 1.5 times transformers' own error in 16 bits."""
    assert relative_error(ours, exact) < (1.5 * relative_error(theirs, exact) if HAS_GPU else 1e-5)


def score_and_check(engine, reference, pairs):
    samplings = [Sampling(prompt_logprobs=True, first_scored=len(context)) for context, _ in pairs]
    answers = engine.generate([context + rest for context, rest in pairs], 1, samplings)
    ours, references = [], []
    for (context, rest), answer in zip(pairs, answers, strict=True):
        both = torch.stack(reference.logprobs(context + rest))[:, len(context) - 1 : -1]
        logprobs, top_ids, tops = map(torch.tensor, zip(*answer.scored, strict=True))
        ours += logprobs, tops
        references += both[:, range(len(rest)), rest], both.amax(dim=2)
        # In 16 bits, the likeliest token may be another of a near-tie.
        behind = both[0].amax(dim=1) - both[0, range(len(rest)), top_ids]
        assert behind.max() <= (2 * (both[0] - both[1]).abs().max() if HAS_GPU else 0)
    check(torch.cat(ours), *torch.cat(references, dim=1))
    return [answer.cached_tokens for answer in answers]


def test_scores_are_transformers_and_contexts_come_from_the_cache(tmp_path):
    folder = tiny_checkpoint(tmp_path, dtype=DTYPE, **FIELDS)
    engine, reference = Engine(folder, DEVICE, **SETTINGS), Reference(folder)
    assert engine.capacity.has_head
    long, border, *rests = random_prompts([330 * SCALE, 64, 1, 7, 40, 290], VOCAB)
    pairs = [(long, rest) for rest in rests] + [(border, rests[2]), (long[:1], rests[3])]
    score_and_check(engine, reference, pairs)
    # All is cached by now, but a context's last token is computed for its logits.
    cached = score_and_check(engine, reference, pairs)
    assert cached == [(len(context) - 1) // 16 * 16 for context, _ in pairs]


@pytest.mark.skipif(HAS_GPU, reason="snapshots are the scheduler's, and the tiny hybrid the CPU's")
def test_a_hybrid_takes_its_snapshot_in_the_context(tmp_path):
    folder = tiny_variant(tmp_path, "qwen3.5")
    engine, reference = Engine(folder, **SETTINGS), Reference(folder)
    context, one, other = random_prompts([140, 60, 9], VOCAB)
    assert score_and_check(engine, reference, [(context, one)]) == [0]
    assert score_and_check(engine, reference, [(context, other), (context, one)]) == [128, 128]


def test_embeddings_of_a_checkpoint_without_a_head(tmp_path):
    folder = tiny_checkpoint(tmp_path, dtype=DTYPE, **FIELDS)
    reference = Reference(folder)
    engine = Engine(as_embedder(folder), DEVICE, **SETTINGS)
    assert not engine.capacity.has_head
    prompts = random_prompts([1, 17, 301 * SCALE, 5, 90], VOCAB)
    states = [torch.stack(reference.states(prompt)) for prompt in prompts]

    def pooled(both, pooling):
        weights = torch.arange(1.0, both.shape[1] + 1)
        means = {
            Pooling.MEAN: both.mean(dim=1),
            Pooling.WEIGHTED_MEAN: weights @ both / sum(weights),
        }
        return means.get(pooling, both[:, -1])

    alike = [[each] * len(prompts) for each in Pooling]
    for poolings in [*alike, alike[0], [*Pooling, *Pooling][: len(prompts)]]:
        answers = engine.generate(prompts, 1, [Sampling(pooling=each) for each in poolings])
        expected = torch.stack([*map(pooled, states, poolings)], dim=1)
        check(torch.stack([answer.embedding for answer in answers]), *expected)
    (again,) = engine.generate(prompts[-1:], 1, Sampling(pooling=Pooling.LAST_TOKEN))
    assert again.cached_tokens == 80
