"""Processed logprobs are those of transformers' own processors."""

import pytest
import torch
import transformers

from headrace.wire.plan import Sampling
from tests.worker.engine import Engine, reference_logits, reference_model

PROMPT = [5] * 20
OPTIONS = {"repetition_penalty": 1.2, "logprobs": 6, "processed_logprobs": True}
PROCESSORS = [
    transformers.SequenceBiasLogitsProcessor({(5,): 7.0, (6,): 5.0}),
    transformers.RepetitionPenaltyLogitsProcessor(1.2),
    transformers.TemperatureLogitsWarper(0.7),
    transformers.TopKLogitsWarper(5),
    transformers.TopPLogitsWarper(0.9),
]


@pytest.mark.parametrize("settings", [{}, {"speculate": "ngram"}, {"deterministic": True}], ids=str)
def test_they_are_of_the_distribution_that_was_drawn_from(tiny_folder, settings):
    engine = Engine(tiny_folder, max_running=4, kv_blocks=32, max_batch_tokens=64, **settings)
    options = OPTIONS | {"logit_bias": ((5, 7.0), (6, 5.0))}
    samplings = [
        Sampling(0.7, 5, 0.9, **options),
        Sampling(**options),
        Sampling(0.7, 5, logprobs=6),
    ]
    answers, model = engine.generate([PROMPT] * 3, 40, samplings), reference_model(tiny_folder)
    assert bool(engine.scheduler.load().accepted_tokens) == ("speculate" in settings)
    for answer, count in zip(answers, [5, 2, 0], strict=True):
        process = transformers.LogitsProcessorList(PROCESSORS[:count])
        for step, logits in enumerate(reference_logits(model, PROMPT, answer.tokens)):
            history, ours = torch.tensor([PROMPT + answer.tokens[:step]]), answer.logprobs[step]
            theirs = process(history, logits[None])[0].log_softmax(0)
            likeliest = theirs.topk(min(6, int(theirs.isfinite().sum()))).indices.tolist()
            assert ours.top_ids == likeliest
            expected = theirs[[answer.tokens[step], *likeliest]].tolist()
            assert [ours.chosen, *ours.top_values] == pytest.approx(expected, abs=1e-4)
