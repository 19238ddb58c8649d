"""Two real processes that run the same engine as ranks. They start once, for many checkpoints."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

from torch import distributed

from tests.worker.engine import Engine


class TwoRanks(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(2, multiprocessing.get_context("spawn"))

    def generate(self, folder, *arguments, **settings):
        """For each rank: its answers, its scheduler's load, and its bytes of matrices."""
        with tempfile.TemporaryDirectory() as meeting:
            settings |= {"tensor_parallel": 2, "rendezvous": f"{meeting}/file"}
            ranks = [self.submit(_generate, folder, arguments, rank=n, **settings) for n in (0, 1)]
            return [each.result() for each in ranks]


def _generate(folder, arguments, **settings):
    try:
        engine = Engine(folder, **settings)
        answers = engine.generate(*arguments)
        for answer in answers:  # tensors would each travel through a descriptor
            answer.logits = [row.numpy() for row in answer.logits]
        return answers, engine.scheduler.load(), engine.runner.forward.decoder.weights.step_bytes()
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
