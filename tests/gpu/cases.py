"""A model on a GPU, beside transformers' own in float32 and in 16 bits."""

from contextlib import nullcontext

import torch

from tests.worker.engine import (
    Engine,
    random_prompts,
    reference_logits,
    reference_model,
    relative_error,
)

VOCAB = 5000
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 1024,
    "intermediate_size": 2752,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8400,
    "initializer_range": 0.03,
}
SETTINGS = {"device": "cuda", "keep_logits": True, "max_running": 40, "kv_blocks": 2000}


class Case:
    def __init__(self, folder, kernels, reference=None, **settings):
        self.folder, self.kernels = folder, kernels
        self.engine = Engine(folder, kernels=kernels, **SETTINGS | settings)
        self.exact = reference_model(reference or folder).cuda()
        self.theirs = reference_model(reference or folder, "auto").cuda()
        self.their_rounding = nullcontext

    def check(self, prompts, answers, greedy=True):
        """No further from float32 than 1.5 times transformers' own error in 16 bits."""
        for prompt, answer in zip(prompts, answers, strict=True):
            exact = reference_logits(self.exact, prompt, answer.tokens)
            with self.their_rounding():
                theirs = reference_logits(self.theirs, prompt, answer.tokens)
            ours = torch.stack(answer.logits)
            assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)
            # The step's own head may differ from this one by a padded batch's rounding.
            drawn = ours.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
            assert not greedy or (ours.amax(dim=1) - drawn).max() < 0.02

    def check_a_mixed_batch(self):
        prompts = random_prompts([5, 700, 33, 1200, 300], VOCAB)
        self.check(prompts, self.engine.generate(prompts, 20, every=3))
