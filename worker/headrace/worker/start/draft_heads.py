"""Finds the draft head that --speculate names, and attaches it to the model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from headrace.wire.draft_heads import MTP, is_dflash
from headrace.wire.errors import StartupError
from headrace.wire.settings import NGRAM, EngineSettings
from headrace.worker.base.device import Device
from headrace.worker.base.packed import UNIT
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.draft_head_config import MTP_ROOT, dflash_spec, mtp_spec
from headrace.worker.loading.draft_heads import has_mtp, load_head
from headrace.worker.loading.fill import as_stored
from headrace.worker.loading.sharding import shard
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import ModelSpec
from headrace.worker.speculation.dflash import DFlashHead
from headrace.worker.speculation.mtp import MtpHead
from headrace.worker.start.choices import served_spec
from headrace.worker.step.forward import Forward

log = logging.getLogger(__name__)

# About as many tokens as tokenizers have for English and code, before those for other languages.
_NARROW_VOCABULARY = 96 << 10


class Head(NamedTuple):
    spec: DraftHeadSpec  # of this rank
    checkpoint: Checkpoint | None  # None with random weights


def find_head(folder: Path, model: ModelSpec, settings: EngineSettings, rank: int) -> Head | None:
    """`folder` and `model` are the served ones, whole."""
    if settings.speculate == MTP:
        whole = mtp_spec(model)
    elif settings.speculate not in (None, NGRAM) and is_dflash(Path(settings.speculate)):
        folder, length = Path(settings.speculate), settings.max_model_len or model.context_len
        own = served_spec(
            folder, structs.replace(settings, max_model_len=length, quantization=None)
        )
        whole = dflash_spec(folder, own, model)
    else:
        return None
    _, spec = shard([model, whole], rank, settings.tensor_parallel)
    checkpoint = None if settings.random_weights else Checkpoint(folder)
    if checkpoint:
        if settings.speculate == MTP and not has_mtp(checkpoint):
            raise StartupError(
                f"--speculate {MTP}: {folder} has no {MTP_ROOT}.* tensors; "
                "saving or quantizing a model often leaves its head out"
            )
        spec = as_stored(spec, checkpoint)
    assert isinstance(spec, DraftHeadSpec)
    return Head(spec, checkpoint)


def mention_unused_head(checkpoint: Checkpoint, settings: EngineSettings) -> None:
    if settings.speculate != MTP and has_mtp(checkpoint):
        log.info("the checkpoint has an MTP head that is not used; --speculate %s uses it", MTP)


def attach(head: Head, forward: Forward, build: Callable[..., Decoder]) -> Decoder:
    """`build` makes a decoder of a loader and a spec. Returns the head's."""
    served, device = forward.decoder, forward.device
    spec = replace(head.spec, small_vocabularies=_small_vocabularies(head.spec, device))
    own = build(lambda *_: load_head(head.checkpoint, spec, served.weights, device), spec)
    if spec.root == MTP_ROOT:
        forward.head = MtpHead(forward, replace(own, mixers=served.mixers))
    else:
        forward.head = DFlashHead(forward, own)
    return own


def _small_vocabularies(spec: DraftHeadSpec, device: Device) -> tuple[int, ...]:
    if not device.keeps_packed or spec.hidden_size % UNIT:
        return ()
    # DFlash reads the copy only once a step. With several ranks, the first has all common tokens.
    narrows = spec.root == MTP_ROOT and spec.ranks == 1 and spec.vocab_size > _NARROW_VOCABULARY
    return (spec.vocab_size, _NARROW_VOCABULARY) if narrows else (spec.vocab_size,)
