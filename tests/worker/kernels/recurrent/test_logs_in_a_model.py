"""The CPU's engine with the Hopper path's recurrent kernels, whose states have logs."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Sampling
from headrace.worker.backends.cuda.recurrence import CudaRecurrence
from headrace.worker.backends.plain import attention
from headrace.worker.base.batch import Limits
from headrace.worker.kernels.recurrent.delta_step import DeltaStep
from tests.checkpoints import tiny_variant
from tests.worker.devices import HAS_GPU
from tests.worker.engine import Engine, random_prompts, reference_logits, relative_error

HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
LIMITS = Limits(max_model_len=512, max_running=2, max_batch_tokens=128, block_size=16)
REPEATING = Sampling(presence_penalty=-2, frequency_penalty=-0.02)  # some drafts hold, not all


@pytest.mark.skipif(HAS_GPU, reason="tests/gpu has whole models")
def test_drafts_and_a_next_turn(device, monkeypatch, tmp_path):
    def recurrence(spec):
        return CudaRecurrence(spec, LIMITS, device, DeltaStep(spec, 8), scan_stages=3)

    monkeypatch.setattr(attention, "PlainRecurrence", recurrence)
    folder = tiny_variant(tmp_path, "qwen3.5", **HEADS)
    sizes = {"max_running": 2, "max_batch_tokens": 128, "kv_blocks": 40}
    engine = Engine(folder, dtype="bfloat16", speculate="ngram", keep_logits=True, **sizes)
    exact, theirs = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
        for dtype in (torch.float32, torch.bfloat16)
    )

    def check(prompt, *arguments):
        [answer] = engine.generate([prompt], *arguments)
        wanted, rounded = (
            reference_logits(each, prompt, answer.tokens) for each in (exact, theirs)
        )
        ours = torch.stack(answer.logits)
        assert relative_error(ours, wanted) < 1.5 * relative_error(rounded, wanted)
        return answer

    engine.forget(draft_costs=DraftCosts(0, 0, 0, 0))
    prompt, tail = random_prompts([41, 20], 320)
    first, load = check(prompt, 28, REPEATING), engine.scheduler.load()
    assert 0 < load.accepted_tokens < load.draft_tokens
    assert check([*prompt, *first.tokens, *tail], 3).cached_tokens == 64
