"""The real worker, but each token that it draws is replaced by one from a script.

Random weights repeat themselves, so their acceptance means nothing. With this a full-size model
does all its work and says what a real small one said; drafting and accepting are untouched.
The script is the file FORCED_ANSWERS. Other prompts get random tokens, which no draft foresees.
"""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import torch

from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.draws import NEXT_POSITION, TABLE_ROW
from headrace.worker.step.tables import Tables

_RANDOM_IDS = 30_000
_scripts = {}  # "rows" is shaped like the token table


def force(ops):
    def draw(logits, draws, filtered, table, out, real=ops.draw):
        real(logits, draws, filtered, table, out)
        cells = draws[:, TABLE_ROW].long() * table.shape[1] + draws[:, NEXT_POSITION]
        torch.index_select(_scripts["rows"].view(-1), 0, cells, out=out)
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
            _scripts["random"] = torch.randint_like(tables.tokens[0], _RANDOM_IDS)
            _scripts["rows"] = torch.zeros_like(tables.tokens)
        if join.tokens in whole:
            tables.device.upload(_scripts["rows"][join.row], whole[join.tokens])
        else:
            _scripts["rows"][join.row] = _scripts["random"]

    Tables._join = join
    force(PlainOps)
    if torch.cuda.is_available():
        from headrace.worker.backends.cuda.ops import CudaOps

        force(CudaOps)
    runpy.run_module("headrace.worker", run_name="__main__")


if __name__ == "__main__":
    main()
