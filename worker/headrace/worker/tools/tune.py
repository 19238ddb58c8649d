"""Finds the fastest kernels for a model and a card.

Kernels overlap their neighbours, so a candidate is judged by the whole step's time, with all the
other choices held.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from msgspec.structs import replace

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.cuda.tuning import Tuning, default_tuning, tuning_path, write_tuning
from headrace.worker.kernels.gemm import matvec
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Schedule
from headrace.worker.model.specs import Product
from headrace.worker.tools.rig import Rig, Step

_CONTEXT = 512
# A candidate must win by more than timings vary.
_MARGIN = 0.997
_CHOICES: dict[str, Iterable[int]] = {
    "stage_units": (2, 3, 4, 5, 8),
    "lead_kib": (0, 25, 50, 100),
    "l2_kib": (0, 40, 80),
}
_PORTABLE_CHOICES: dict[str, Iterable[int]] = {"stage_units": (2, 3, 4, 5)}


def tune(folder: Path, settings: EngineSettings, say: Callable[[str], None]) -> Path:
    rows = max(TOKEN_SIZES)
    blocks = rows * _CONTEXT // settings.block_size
    rig = Rig(folder, replace(settings, max_running=rows, kv_blocks=blocks, cuda_graphs=True))
    if reason := rig.assembly.path.why_unsuited:
        raise StartupError(f"there is nothing to tune: {reason}")
    path = tuning_path(rig.spec, rig.forward.device.name, rig.assembly.target)
    write_tuning(Tuner(rig, say).search(), path)
    return path


class Tuner:
    def __init__(self, rig: Rig, say: Callable[[str], None]) -> None:
        self._rig = rig
        self._say = say
        self._context = min(_CONTEXT, rig.forward.limits.max_model_len - 1)
        self._target = rig.assembly.target
        self.best = replace(default_tuning(rig.spec, self._target), short_gemm=False)

    def search(self) -> Tuning:
        for tokens in TOKEN_SIZES:
            for product in self._rig.spec.distinct_products:
                self._search_product(product, tokens)
        if self._rig.assembly.short_tilings(with_gemm := replace(self.best, short_gemm=True)):
            self._try("GEMM", max(TOKEN_SIZES), [with_gemm])
        parts = [replace(self.best, attention_part_tokens=size) for size in (64, 128, 256, 1024)]
        self._try("attention", 1, [*parts, replace(self.best, attention="flashinfer")])
        return self.best

    def _search_product(self, product: Product, tokens: int) -> None:
        if not (splits := matvec.splits_that_fit(product, tokens, self._target)):
            return

        def having(schedule: Schedule | None) -> Tuning:
            chosen = {**self.best.schedules[tokens], product.name: schedule}
            return replace(self.best, schedules={**self.best.schedules, tokens: chosen})

        label = f"{product.name}, {tokens} rows"
        by_split = [
            having(matvec.schedule_for(product, tokens, split, self._target)) for split in splits
        ]
        self._try(f"{label}, split", tokens, by_split)
        choices = _CHOICES if self._target.bulk_copies else _PORTABLE_CHOICES
        for field, values in choices.items():
            schedule = self.best.schedules[tokens][product.name]
            assert schedule
            candidates = [having(replace(schedule, **{field: value})) for value in values]
            self._try(f"{label}, {field}", tokens, candidates)
        self._try(f"{label}, general", tokens, [having(None)])

    def _try(self, label: str, rows: int, candidates: list[Tuning]) -> None:
        rig, tunings = self._rig, [self.best, *candidates]
        with ThreadPoolExecutor() as pool:
            compiled = list(pool.map(rig.assembly.ops, tunings))
        seconds = []
        for tuning, ops in zip(tunings, compiled, strict=True):
            rig.use(ops, rig.assembly.mixers(tuning), rows)
            seconds.append(rig.seconds(Step(rows, self._context)))
        torch.cuda.empty_cache()
        held, *others = seconds
        if min(others) < _MARGIN * held:
            self.best = candidates[others.index(min(others))]
        against = " ".join(f"{each * 1e3:.3f}" for each in others)
        self._say(f"{label}: {held * 1e3:.3f} ms against {against}")
