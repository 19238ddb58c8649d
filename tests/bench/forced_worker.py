"""The real worker, but each token that it draws is replaced by one from a script.

Random weights repeat themselves, so their acceptance means nothing. With this a full-size model
does all its work and says what a real small one said; drafting and accepting are untouched.
The script is the file FORCED_ANSWERS. Other prompts get random tokens, which no n-gram foresees.

A draft head does all its work too, and then says the script's tokens, but for every so many. That
gives 2.9 tokens a step. After a prompt that begins with NEVER_RIGHT, it says none of them.
"""

import itertools
import json
import os
import runpy
from pathlib import Path

import numpy as np
import torch

from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.draws import NEXT_POSITION, TABLE_ROW
from headrace.worker.speculation.draft_head import DraftHead
from headrace.worker.start import speculation
from headrace.worker.step.tables import Tables

RANDOM_IDS, NEVER_RIGHT = 30_000, 7
STEPS = [4, 1, 4, 3, 2, 4, 4, 1, 4, 2]  # in tokens; the last of each is not drafted
_scripts = {}  # "model" and "head" are shaped like the token table
_speaker = ["model"]


def force(ops):
    def draw(logits, draws, filtered, table, out, real=ops.draw):
        real(logits, draws, filtered, table, out)
        # In few launches, since they are timed with the step.
        cells = out.new_empty(len(out), dtype=torch.int64)
        torch.add(draws[:, NEXT_POSITION], draws[:, TABLE_ROW], alpha=table.shape[1], out=cells)
        torch.index_select(_scripts[_speaker[-1]].view(-1), 0, cells, out=out)
        table.view(-1).index_copy_(0, cells, out)

    ops.draw = staticmethod(draw)


def main():
    recorded = json.loads(Path(os.environ["FORCED_ANSWERS"]).read_text())
    whole = {
        np.int32(each["prompt"]).tobytes(): np.int32(each["prompt"] + each["answer"])
        for each in recorded
    }

    def join(tables, join, real=Tables._join):
        real(tables, join)
        if not _scripts:
            length = tables.tokens.shape[1]
            _scripts["random"] = torch.randint_like(tables.tokens[0], RANDOM_IDS)
            _scripts["model"], _scripts["head"] = tables.tokens.new_zeros(2, *tables.tokens.shape)
            wrong = itertools.cycle(at == n - 1 for n in STEPS for at in range(n))
            _scripts["wrong"] = tables.tokens.new_tensor([*itertools.islice(wrong, length)])
        script = _scripts["model"][join.row]
        if join.tokens in whole:
            tables.device.upload(script, whole[join.tokens])
        else:
            script.copy_(_scripts["random"])
        never = np.frombuffer(join.tokens, np.int32)[0] == NEVER_RIGHT
        torch.add(script, 1 if never else _scripts["wrong"], out=_scripts["head"][join.row])

    def draft(*arguments, real=DraftHead._draw):
        _speaker.append("head")
        real(*arguments)
        _speaker.pop()

    Tables._join, DraftHead._draw = join, draft
    force(PlainOps)
    if torch.cuda.is_available():
        from headrace.worker.backends.cuda.ops import CudaOps

        force(CudaOps)
    else:  # a trial on the CPU should take the steps that a GPU would
        for costs in (speculation._TOKEN_COST, speculation._LAYER_BYTES):
            costs["cpu"] = costs["cuda"]
    runpy.run_module("headrace.worker", run_name="__main__")


if __name__ == "__main__":
    main()
