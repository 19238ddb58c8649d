"""Runs the worst case before the worker says that it is ready, so nothing grows afterwards."""

from headrace.wire.arithmetic import ceil_div
from headrace.wire.plan import RESERVED_BLOCK, Join, Plan, Sampling
from headrace.worker.step.prompt_logprobs import PROMPT_ROWS_AT_ONCE
from headrace.worker.step.runner import Runner


def run_worst_case(runner: Runner, max_logprobs: int, longest: int) -> None:
    """The fullest batch with every option on, one row `longest` tokens long; then small ones."""
    limits = runner.forward.limits
    costly = Sampling(
        temperature=1,
        top_k=1,
        top_p=0.5,
        min_p=0.5,
        repetition_penalty=2,
        min_tokens=1,
        stop_ids=(0,),
        logprobs=min(max_logprobs, runner.forward.decoder.spec.vocab_size),
    )
    counts, spare_tokens = [], limits.max_batch_tokens - limits.max_running
    for _ in range(limits.max_running):
        extra = min(spare_tokens, longest - 1)
        counts.append(1 + extra)
        spare_tokens -= extra
    _run(runner, costly, counts, first_length=longest)
    scored = min(PROMPT_ROWS_AT_ONCE + 1, counts[0])
    _run(runner, Sampling(prompt_logprobs=True), [scored], scored)
    # PyTorch picks other kernels for one row, and FlashInfer compiles another for a history.
    _run(runner, costly, [1], min(2, longest))


def _run(runner: Runner, sampling: Sampling, counts: list[int], first_length: int) -> None:
    """Prompts of token 0, all of whose blocks are the reserved one."""
    lengths = [first_length, *counts[1:]]
    joins = [
        Join(
            row,
            bytes(4 * n),
            n,
            sampling,
            [RESERVED_BLOCK] * ceil_div(n, runner.forward.limits.block_size),
        )
        for row, n in enumerate(lengths)
    ]
    starts = [length - count for length, count in zip(lengths, counts, strict=True)]
    rows = list(range(len(counts)))
    runner.run(Plan(joins, [], [], rows, starts, counts, [True] * len(rows)))()
