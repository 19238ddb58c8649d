"""Chooses the kernels for a model and a card, and says which they are."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.attention import GeneralAttention, HopperAttention
from headrace.worker.backends.cuda.device import CudaDevice
from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.cuda.paged import HEAD_SIZES, Generation, PagedAttention
from headrace.worker.backends.cuda.tuning import (
    Tuning,
    default_tuning,
    products,
    read_tuning,
    tuning_path,
)
from headrace.worker.kernels.attention import heads
from headrace.worker.kernels.gemm.matmul import Matmul, fitted_tilings
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Matvec
from headrace.worker.kernels.gemm.product import Product
from headrace.worker.loading.config import ModelConfig
from headrace.worker.model.seam import Attention, Backend, Limits
from headrace.worker.model.weights import MATRICES

_HOPPER = (9, 0)
_ADA = (8, 9)
_AMPERE = (8, 0)

cached_matvec = cache(Matvec)


@cache
def _fitted_matmul(product: Product, sm_count: int) -> Matmul | None:
    tilings = fitted_tilings(product, sm_count)
    return Matmul(product, tilings, sm_count) if tilings else None


@dataclass(frozen=True)
class Assembly:
    config: ModelConfig
    limits: Limits
    device: CudaDevice
    dtype: torch.dtype
    rope: Tensor

    def backend(self, general: bool) -> Backend:
        if self.device.capability < _AMPERE:
            raise StartupError(f"{self.device.name} is too old: a GPU must be Ampere or newer")
        if self.config.head_dim % 16 or self.config.head_dim > max(HEAD_SIZES):
            raise StartupError(
                f"head size {self.config.head_dim} does not run on a GPU; "
                f"multiples of 16 up to {max(HEAD_SIZES)} do"
            )
        if general:
            return self._general("--kernels general", "fa2")
        if reason := self.why_general():
            return self._general(reason, "fa3" if self.device.capability == _HOPPER else "fa2")
        path = tuning_path(self.config, self.device.name)
        tuned = path.exists()
        tuning = read_tuning(self.config, path) if tuned else default_tuning(self.config)
        ops, attention = self.ops(tuning), self.attention(tuning)
        left = [
            f"{name} at up to {tokens} tokens"
            for tokens, schedules in tuning.schedules.items()
            for name, schedule in schedules.items()
            if schedule is None
        ]
        left += [
            f"{each.name} above {max(TOKEN_SIZES)} tokens"
            for each in products(self.config)
            if each.name in MATRICES and not _fitted_matmul(each, self.device.sm_count)
        ]
        left += ["decode attention"] if isinstance(attention, GeneralAttention) else []
        description = "Hopper path, " + (f"tuned by {path}" if tuned else "default schedules")
        if left:
            description += f"; general kernels for {', '.join(left)}"
        return Backend(ops, attention, description)

    def why_general(self) -> str | None:
        if self.device.capability != _HOPPER:
            return "our own kernels need Hopper"
        return None if self.dtype == torch.bfloat16 else "our own kernels need bfloat16"

    def ops(self, tuning: Tuning) -> CudaOps:
        sm_count = self.device.sm_count
        with ThreadPoolExecutor() as pool:
            matmuls = pool.map(lambda each: _fitted_matmul(each, sm_count), products(self.config))
            compiling = {
                (each, tokens): pool.submit(cached_matvec, each, tokens, chosen, sm_count)
                for tokens, schedules in tuning.schedules.items()
                for each in products(self.config)
                if (chosen := schedules.get(each.name))
            }
        matvecs = {key: each.result() for key, each in compiling.items()}
        return CudaOps(matvecs, filter(None, matmuls), self._fp8_cores)

    def attention(self, tuning: Tuning) -> Attention:
        if tuning.attention == "flashinfer" or not heads.covers(self.config):
            return self._general_attention("fa3")
        attention = HopperAttention(
            self.config, self.limits, self.device, self.rope, self._paged("fa3")
        )
        attention.decode.least_tokens = tuning.attention_part_tokens
        return attention

    def _general(self, reason: str, for_chunks: Generation) -> Backend:
        description = f"general path ({reason}): cuBLAS, Triton and FlashInfer"
        ops = CudaOps({}, fp8_cores=self._fp8_cores)
        return Backend(ops, self._general_attention(for_chunks), description)

    def _general_attention(self, for_chunks: Generation) -> GeneralAttention:
        return GeneralAttention(self.rope, self._paged("fa2"), self._paged(for_chunks))

    def _paged(self, generation: Generation) -> PagedAttention:
        return PagedAttention(self.config, self.limits, self.device, self.dtype, generation)

    @property
    def _fp8_cores(self) -> bool:
        return self.device.capability >= _ADA
