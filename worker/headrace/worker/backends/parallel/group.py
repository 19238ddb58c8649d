"""Gives each rank its part of the machine, and joins it to the ranks' process group."""

import os

import torch
from torch import distributed

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.base.device import Device


def claim_gpu(rank: int, ranks: int) -> None:
    """Call it before CUDA starts. The rank's card becomes number 0 for every library."""
    if not (count := torch.cuda.device_count()):
        return
    if count < ranks:
        raise StartupError(f"--tensor-parallel {ranks} needs {ranks} GPUs, and there are {count}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",")[:ranks] if visible else [str(card) for card in range(ranks)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards[rank:] + cards[:rank])


def join_ranks(rendezvous: str, rank: int, settings: EngineSettings, device: Device) -> None:
    # Both libraries listen without authentication, by default on the machine's own address.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    on_nccl = device.torch.type == "cuda" and not settings.share_gpu
    distributed.init_process_group(
        "nccl" if on_nccl else "gloo",
        f"file://{rendezvous}",
        rank=rank,
        world_size=settings.tensor_parallel,
        device_id=device.torch if on_nccl else None,
    )
    # Other cards take other kernels and graphs, and their collectives would not pair up.
    names = [""] * settings.tensor_parallel
    distributed.all_gather_object(names, device.name)
    if len(set(names)) > 1:
        raise StartupError(f"--tensor-parallel needs GPUs of one kind, not {', '.join(names)}")
