"""Chooses the kernels for a model and a card, and says which they are."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import torch

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.attention import GeneralAttention, HopperAttention
from headrace.worker.backends.cuda.device import CudaDevice
from headrace.worker.backends.cuda.experts import HopperExperts
from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.cuda.paged import Version
from headrace.worker.backends.cuda.recurrence import CudaRecurrence
from headrace.worker.backends.cuda.tuning import Tuning, default_tuning, read_tuning, tuning_path
from headrace.worker.base.batch import Limits
from headrace.worker.kernels.attention.general_attention import LARGEST_HEAD
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.gemm.matmul import Matmul, fitted_tilings
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Matvec
from headrace.worker.kernels.norms.norm_add import NormAdd
from headrace.worker.kernels.recurrent.delta_step import DeltaStep
from headrace.worker.kernels.recurrent.general_step import GeneralStep
from headrace.worker.model.seam import Attention, Mixers
from headrace.worker.model.specs import AttentionSpec, Epilogue, ModelSpec, Product

_HOPPER = (9, 0)
_ADA = (8, 9)
_AMPERE = (8, 0)

cached_matvec = cache(Matvec)
_cached_experts = cache(HopperExperts)


@cache
def _fitted_matmul(product: Product, sm_count: int) -> Matmul | None:
    tilings = fitted_tilings(product, sm_count)
    return Matmul(product, tilings, sm_count) if tilings else None


@dataclass(frozen=True)
class Assembly:
    spec: ModelSpec
    limits: Limits
    device: CudaDevice
    dtype: torch.dtype

    def backend(self, general: bool) -> tuple[CudaOps, Mixers, str]:
        """Also returns a description of the kernels, for the start-up log."""
        if self.device.capability < _AMPERE:
            raise StartupError(f"{self.device.name} is too old: a GPU must be Ampere or newer")
        for size in (each.head_dim for each in self.spec.attention_kinds):
            if size % 16 or size > LARGEST_HEAD:
                raise StartupError(
                    f"head size {size} does not run on a GPU; "
                    f"multiples of 16 up to {LARGEST_HEAD} do"
                )
        if reason := "--kernels general" if general else self.why_general():
            version: Version = "fa2" if general or self.device.capability != _HOPPER else "fa3"
            mixers = Mixers(
                {each: self._attention(each, version) for each in self.spec.attention_kinds}
            )
            mixers.recurrence = self._recurrence(general=True)
            description = f"general path ({reason}): cuBLAS, Triton and FlashInfer"
            return self._ops([]), mixers, description
        path = tuning_path(self.spec, self.device.name)
        tuned = path.exists()
        tuning = read_tuning(self.spec, path) if tuned else default_tuning(self.spec)
        ops, mixers = self.ops(tuning), self.mixers(tuning)
        left = [
            f"{name} at up to {tokens} tokens"
            for tokens, schedules in tuning.schedules.items()
            for name, schedule in schedules.items()
            if schedule is None
        ]
        left += [
            f"{each.name} above {max(TOKEN_SIZES)} tokens"
            for each in self.spec.distinct_products
            if each.epilogue is not Epilogue.LOGITS
            and not _fitted_matmul(each, self.device.sm_count)
        ]
        if not all(map(HopperExperts.covers, self.spec.distinct_experts.values())):
            left.append("experts")
        if any(isinstance(each, GeneralAttention) for each in mixers.values()):
            left.append("decode attention")
        if self.spec.recurrent and not DeltaStep.covers(self.spec.recurrent):
            left.append("decoding in recurrent layers")
        description = "Hopper path, " + (f"tuned by {path}" if tuned else "default schedules")
        if left:
            description += f"; general kernels for {', '.join(left)}"
        return ops, mixers, description

    def why_general(self) -> str | None:
        if self.device.capability != _HOPPER:
            return "our own kernels need Hopper"
        return None if self.dtype == torch.bfloat16 else "our own kernels need bfloat16"

    def ops(self, tuning: Tuning) -> CudaOps:
        products, sm_count = self.spec.distinct_products, self.device.sm_count
        size, has_post_norms = self.spec.hidden_size, self.spec.layers[0].post_norms
        with ThreadPoolExecutor() as pool:
            experts = [
                pool.submit(_cached_experts, *each, self.limits.spare_row, sm_count)
                for each in self.spec.distinct_experts.items()
                if HopperExperts.covers(each[1])
            ]
            matmuls = pool.map(lambda each: _fitted_matmul(each, sm_count), products)
            matvecs = [
                pool.submit(cached_matvec, each, tokens, chosen, sm_count)
                for tokens, schedules in tuning.schedules.items()
                for each in products
                if (chosen := schedules.get(each.name))
            ]
        return self._ops(
            [each.result() for each in matvecs],
            filter(None, matmuls),
            [each.result() for each in experts],
            NormAdd(size, self.spec.norm_eps) if has_post_norms and NormAdd.covers(size) else None,
        )

    @property
    def _ops(self) -> partial[CudaOps]:
        fp8_cores = self.device.capability >= _ADA
        return partial(CudaOps, fp8_cores=fp8_cores, spare_row=self.limits.spare_row)

    def mixers(self, tuning: Tuning) -> Mixers:
        part_tokens = tuning.attention_part_tokens if tuning.attention == "headrace" else None
        specs = self.spec.attention_kinds
        mixers = Mixers({each: self._attention(each, "fa3", part_tokens) for each in specs})
        mixers.recurrence = self._recurrence(general=False)
        return mixers

    def _recurrence(self, general: bool) -> CudaRecurrence | None:
        if not (spec := self.spec.recurrent):
            return None
        kernel = GeneralStep if general or not DeltaStep.covers(spec) else DeltaStep
        step = kernel(spec, self.device.sm_count)
        scan_stages = 3 if self.device.capability == _HOPPER else 2  # as shared memory allows
        return CudaRecurrence(spec, self.limits, self.device, step, scan_stages)

    def _attention(
        self, spec: AttentionSpec, for_chunks: Version, part_tokens: int | None = None
    ) -> Attention:
        """Ours if given `part_tokens`, the shortest part of a history, or else the general one."""
        heads = Heads(spec, self.limits, self.device, self.device.sm_count)
        if part_tokens and heads.have_kernels:
            return HopperAttention(heads, part_tokens)
        return GeneralAttention(heads, self.dtype, for_chunks)
