"""A rank's weights with their updater, and the forms in which new ones come."""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from headrace.wire.settings import EngineSettings
from headrace.wire.weights import TensorFile
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.fill import as_stored, load_weights
from headrace.worker.loading.sharding import shard
from headrace.worker.start.choices import served_spec
from headrace.worker.start.updates import Updater
from headrace.worker.step.sleep import tensors_in
from tests.checkpoints import edit_tensors


class Rank:
    """On the CPU, but packed and maybe tiled as on a GPU."""

    def __init__(self, folder, rank=0, tiled=False, **settings):
        self.device, settings = CpuDevice(), EngineSettings(**settings)
        self.device.keeps_packed = True
        (spec,) = shard([served_spec(folder, settings)], rank, settings.tensor_parallel)
        spec = as_stored(spec, Checkpoint(folder))
        self.weights = load_weights(Checkpoint(folder), spec, self.device, torch.bfloat16)
        for index, layer in enumerate(self.weights.layers if tiled else ()):
            from headrace.worker.backends.cuda.experts import TiledExperts

            products, with_shared = spec.products(layer.spec)[-2:], bool(layer.experts.shared)
            experts = TiledExperts.of(layer.experts, *products, with_shared=with_shared)
            self.weights.layers[index] = replace(layer, experts=experts)
        self.updater = Updater(folder, settings, self.device, spec, self.weights)

    def fill(self, source):
        """Over garbage, so that no old byte can pass for a new one."""
        before = addresses(self.weights)
        for each in tensors_in(self.weights).values():
            each.view(torch.uint8).fill_(0x55)
        self.updater.fill(source)
        assert addresses(self.weights) == before


def addresses(tree):
    return [each.data_ptr() for each in tensors_in(tree).values()]


def bits(tree):
    return [each.view(torch.uint8).cpu().numpy().tobytes() for each in tensors_in(tree).values()]


def trained(folder, target):
    """A copy with other weights."""
    shutil.copytree(folder, target)
    generator, tensors = torch.Generator().manual_seed(1), load_file(target / "model.safetensors")
    for each in tensors.values():
        each *= 1 + 0.5 * torch.rand(each.shape, generator=generator)
    edit_tensors(target, **tensors)
    return target


def streamed(named, path):
    """The file that the server makes of a stream."""
    save_file({name: each.detach().clone() for name, each in dict(named).items()}, path)
    return TensorFile(str(path))


@contextmanager
def log_on_failure(server):
    """A client hears only that the engine has failed."""
    try:
        yield
    except Exception:
        sys.stderr.writelines(server.lines[-40:])
        raise


def command(engine, order):
    engine.runner.handlers[type(order)](order)
    engine.forget()
