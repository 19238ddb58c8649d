"""Fills the served weights again, in place. All that can be judged first is judged first."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from headrace.wire.errors import Spoiled, StartupError
from headrace.wire.settings import EngineSettings
from headrace.wire.weights import (
    CheckWeights,
    FillWeights,
    Folder,
    SharedTensors,
    Sleep,
    Wake,
    WeightsSource,
)
from headrace.worker.base.device import Device
from headrace.worker.loading.checkpoint import Checkpoint, Reader
from headrace.worker.loading.fill import Filler, as_stored
from headrace.worker.loading.inventory import Inventory, refuse_any
from headrace.worker.loading.sent import sent_checkpoint
from headrace.worker.loading.sharding import shard
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Weights
from headrace.worker.start.adapters import check_update
from headrace.worker.start.choices import served_spec
from headrace.worker.start.head_updates import UpdatedHead
from headrace.worker.step.sleep import Sleeper

log = logging.getLogger(__name__)

# A trainer may save the text model of a wrapper, in another number format.
_MAY_DIFFER = ("family", "architecture", "dtype")


@contextmanager
def _refusing_any_fault() -> Iterator[None]:
    """At the start, a file that trips the loader may end the worker. Here it has requests."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        log.exception("an update could not be read")
        raise StartupError(f"the update cannot be read: {error!r:.300}") from None


class Updater:
    def __init__(
        self,
        folder: Path,
        settings: EngineSettings,
        device: Device,
        spec: ModelSpec,
        weights: Weights,
        drafters: Sequence[Decoder] = (),
    ) -> None:
        """`drafters` are any draft model, which keeps its weights, and any draft head."""
        self._settings, self._device, self._spec, self._weights = settings, device, spec, weights
        self._config = served_spec(folder, settings)
        loaded_from = Checkpoint(folder) if spec.stored and not settings.random_weights else None
        self._inventory = Inventory(weights, spec, loaded_from)
        heads = [each for each in drafters if isinstance(each.spec, DraftHeadSpec)]
        self._heads = [UpdatedHead(each, loaded_from) for each in heads]
        self.sleeper = Sleeper(device, weights, [each.weights for each in drafters], spec.ranks)

    @property
    def handlers(self) -> dict[type, Callable[[Any], None]]:
        return {
            CheckWeights: lambda command: self.check(command.source),
            FillWeights: lambda command: self.fill(command.source),
            Sleep: lambda command: self.sleeper.sleep(command.keep_weights),
            Wake: lambda command: self.sleeper.wake(),
        }

    def check(self, source: WeightsSource) -> None:
        """Reads no values, and leaves the device alone."""
        self._checked(source)

    def fill(self, source: WeightsSource) -> None:
        began = time.perf_counter()
        with self._opened(source) as (checkpoint, spec):
            filler = Filler(Reader(checkpoint, self._device), spec)
            with _failing_as(StartupError):
                self._check_departures(filler, checkpoint)
            self.sleeper.wake_for_update()
            with _failing_as(Spoiled):
                filler.fill(self._weights)
                for head in self._heads:
                    head.fill(checkpoint, self._device)
            self._device.synchronize()
        log.info("updated the weights in %.2f s", time.perf_counter() - began)

    @contextmanager
    def _opened(self, source: WeightsSource) -> Iterator[tuple[Checkpoint, ModelSpec]]:
        checkpoint, spec = self._checked(source)
        if isinstance(source, SharedTensors):
            with self._device.memory.borrow(source) as borrowed:
                yield sent_checkpoint(source, borrowed), spec
        else:
            yield checkpoint, spec

    @_refusing_any_fault()
    def _checked(self, source: WeightsSource) -> tuple[Checkpoint, ModelSpec]:
        spec = self._spec
        if isinstance(source, Folder):
            checkpoint, spec = self._read_folder(Path(source.path))
        elif spec.stored:
            raise StartupError(
                f"the served checkpoint is stored as {spec.packing}, so it takes only a folder "
                "that is quantized alike; serve an unquantized one, with --quantization if you like"
            )
        else:
            checkpoint = sent_checkpoint(source)
        others = self._inventory.check(checkpoint, spec)
        if not isinstance(source, Folder):  # a folder may have them, as at the start
            refuse_any(checkpoint, others)
        for head in self._heads:
            head.check(checkpoint)
        check_update(checkpoint, self._weights, self._settings)
        return checkpoint, spec

    def _read_folder(self, folder: Path) -> tuple[Checkpoint, ModelSpec]:
        if (folder / "adapter_config.json").exists():
            raise StartupError(f"{folder} has an adapter: merge it, or load it as an adapter")
        config, served = served_spec(folder, self._settings), self._spec
        _require_alike(folder, config, self._config)
        checkpoint = Checkpoint(folder)
        spec = as_stored(shard([config], served.rank, served.ranks)[0], checkpoint)
        _require_alike(folder, spec, served)
        return checkpoint, spec

    def _check_departures(self, filler: Filler, checkpoint: Checkpoint) -> None:
        """These decided which tensors there are, and which kernels were captured."""
        departures, weights = filler.departures(), self._weights
        if departures.untied and weights.head.weight is weights.embedding:
            raise StartupError(
                f"{checkpoint.folder} has a head that differs from its embedding, "
                "but the served model has one tensor for both"
            )
        reordered = {
            (index, name)
            for index, layer in enumerate(weights.layers)
            for name, linear in layer.linears.items()
            if linear.order is not None
        }
        if self._device.keeps_packed and (odd := reordered ^ set(departures.reordered)):
            raise StartupError(
                "{}: in layer {}, {} has an activation order here or in the served weights, "
                "but not in both".format(checkpoint.folder, *min(odd))
            )


@contextmanager
def _failing_as(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise kind(str(error)) from None
    except torch.OutOfMemoryError:
        raise kind("the GPU has no memory left for converting the weights") from None


def _require_alike(folder: Path, spec: ModelSpec, served: ModelSpec) -> None:
    spec = replace(spec, **{name: getattr(served, name) for name in _MAY_DIFFER})
    if spec != served:
        raise StartupError(f"{folder} holds another model: its {_difference(spec, served)}")


def _difference(new: Any, served: Any, path: str = "") -> str:
    """The first field in which two unequal specs differ."""
    if isinstance(new, tuple) and isinstance(served, tuple):
        if len(new) != len(served):
            return f"{path} number {len(new)}, and the served model's {len(served)}"
        at = next(index for index, each in enumerate(new) if each != served[index])
        return _difference(new[at], served[at], f"{path}[{at}]")
    if type(new) is type(served) and (is_dataclass(new) or isinstance(new, Struct)):
        names = new.__struct_fields__ if isinstance(new, Struct) else vars(new)
        name = next(each for each in names if getattr(new, each) != getattr(served, each))
        return _difference(getattr(new, name), getattr(served, name), f"{path}.{name}".lstrip("."))
    return f"{path} is {new!s:.200}, and the served model's {served!s:.200}"
