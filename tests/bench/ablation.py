"""What each optimization gains, in milliseconds a decode step. Needs a Hopper GPU.

python -m tests.bench.ablation CHECKPOINT_FOLDER
"""

import gc
import sys
from pathlib import Path

import torch
from msgspec.structs import replace

from headrace.wire.settings import EngineSettings
from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.cuda.tuning import default_tuning
from headrace.worker.backends.plain.attention import plain_mixers
from headrace.worker.backends.plain.ops import PlainOps
from headrace.worker.base.batch import Kind
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.tools.rig import Rig, Step
from tests.worker.model.compiled import compiled_decoder

# Each workload's step, halfway through its answer.
STEPS = {
    "A": Step(1, 576),
    "C": Step(16, 320),
    "E": Step(1, 8224),
    "G": Step(64, 4288, shared=4096),
}


def open_rig(folder, block_size=16):
    settings = EngineSettings(max_running=64, block_size=block_size, kv_blocks=32768 // block_size)
    return Rig(folder, settings)


def report(name, seconds_of):
    cells = (f"{seconds_of(step) * 1e3:.2f}" for step in STEPS.values())
    print("|", " | ".join([name, *cells]), "|", flush=True)


def ablate(rig):
    assembly, forward, tuning = rig.assembly, rig.forward, default_tuning(rig.spec)
    plain = plain_mixers(rig.spec, forward.limits, forward.device)
    flashinfer = assembly.mixers(replace(tuning, attention="flashinfer"))
    unshared, sharing = assembly.mixers(tuning), assembly.mixers(tuning)
    for each in unshared.values():
        each.least_shared_saving = None
    cublas, ours = CudaOps([]), assembly.ops(tuning)

    def stage(name, ops, attention, graphs=True, compiled=False):
        def seconds_of(step):
            rig.use(ops, attention, step.rows if graphs else None)
            if attention.least_shared_saving:
                forward.capture(Kind.SHARED, step.rows)
            if compiled:
                torch.compiler.reset()
                forward.decoder = compiled_decoder(forward.decoder)
            return rig.seconds(step, repeats=15 if graphs else 5)

        report(name, seconds_of)

    stage("Plain PyTorch", PlainOps(), plain, graphs=False)
    stage("Fused ops and FlashInfer", cublas, flashinfer, graphs=False)
    stage("+ CUDA graphs: the general path", cublas, flashinfer)
    Kernel.dependent_launch = False
    stage("+ our decode attention", cublas, unshared)
    stage("+ our matrix kernels", ours, unshared)
    Kernel.dependent_launch = True
    stage("+ dependent launch", ours, unshared)
    stage("+ shared prefixes: the full engine", ours, sharing)
    stage("Plain PyTorch under `torch.compile`", PlainOps(), plain, graphs=False, compiled=True)


def main(folder):
    print("| Step, ms |", " | ".join(STEPS), "|\n|---|" + "---:|" * len(STEPS))
    for block_size in (8, 32):
        report(f"The full engine, blocks of {block_size}", open_rig(folder, block_size).seconds)
        gc.collect()
    ablate(open_rig(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
