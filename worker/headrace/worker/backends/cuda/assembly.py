"""Chooses the kernels for a model and a card, and says which they are."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import torch

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.attention import (
    GeneralAttention,
    HopperAttention,
    PortableAttention,
)
from headrace.worker.backends.cuda.deterministic import deterministic_backend, uncovered_part
from headrace.worker.backends.cuda.device import CudaDevice
from headrace.worker.backends.cuda.experts import HopperExperts
from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.cuda.paged import Version
from headrace.worker.backends.cuda.path import KernelPath
from headrace.worker.backends.cuda.recurrence import CudaRecurrence
from headrace.worker.backends.cuda.tuning import Tuning, default_tuning, read_tuning, tuning_path
from headrace.worker.base.batch import Limits
from headrace.worker.kernels.attention.general_attention import LARGEST_HEAD
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.gemm.matmul import (
    Matmul,
    ShortMatmul,
    Tiling,
    fitted_tilings,
    short_tiling,
)
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Matvec, Schedule
from headrace.worker.kernels.norms.norm_add import NormAdd
from headrace.worker.kernels.recurrent.delta_step import DeltaStep
from headrace.worker.kernels.recurrent.general_step import GeneralStep
from headrace.worker.kernels.runtime.target import HOPPER, Target
from headrace.worker.model.seam import Attention, Mixers
from headrace.worker.model.specs import AttentionSpec, DeltaNetSpec, Epilogue, ModelSpec, Product

_ADA = (8, 9)
_AMPERE = (8, 0)

cached_matvec = cache(Matvec)
_cached_experts = cache(HopperExperts)


@cache
def _fitted_matmul(product: Product, sm_count: int) -> Matmul | None:
    tilings = fitted_tilings(product, sm_count)
    return Matmul(product, tilings, sm_count) if tilings else None


@cache
def _short_matmul(product: Product, tiling: Tiling, sm_count: int) -> ShortMatmul:
    return ShortMatmul(product, [tiling], sm_count)


@dataclass(frozen=True)
class Assembly:
    spec: ModelSpec
    limits: Limits
    device: CudaDevice
    dtype: torch.dtype
    kernels: str = "auto"  # the flag
    deterministic: bool = False

    @property
    def path(self) -> KernelPath:
        return KernelPath(self.device.capability, self.dtype, self.kernels)

    @property
    def target(self) -> Target:
        return self.path.target

    def backend(self) -> tuple[CudaOps, Mixers, str]:
        """Also returns a description of the kernels, for the start-up log."""
        if self.device.capability < _AMPERE:
            raise StartupError(f"{self.device.name} is too old: a GPU must be Ampere or newer")
        for size in (each.head_dim for each in self.spec.attention_kinds):
            if size % 16 or size > LARGEST_HEAD:
                raise StartupError(
                    f"head size {size} does not run on a GPU; "
                    f"multiples of 16 up to {LARGEST_HEAD} do"
                )
        if self.deterministic:
            self._check_deterministic()
            ops, mixers = deterministic_backend(self.spec, self.limits, self.device)
            return ops, mixers, "deterministic Hopper path"
        if reason := self.path.why_general:
            version: Version = "fa2" if self.kernels == "general" else self._flash_attention
            mixers = Mixers(
                {each: self._attention(each, version) for each in self.spec.attention_kinds}
            )
            mixers.recurrence = self._recurrence()
            description = f"general path ({reason}): cuBLAS, Triton and FlashInfer"
            return self._ops([]), mixers, description
        target = self.target
        file = tuning_path(self.spec, self.device.name, target)
        tuned = file.exists()
        tuning = (
            read_tuning(self.spec, file, target) if tuned else default_tuning(self.spec, target)
        )
        ops, mixers = self.ops(tuning), self.mixers(tuning)
        description = (
            "Hopper path" if self.path.is_hopper else f"portable path ({target.architecture})"
        )
        description += f", tuned by {file}" if tuned else ", default schedules"
        if self.short_tilings(tuning):
            description += f", GEMM from {min(TOKEN_SIZES) + 1} tokens"
        if left := self._left_to_general(tuning, mixers):
            description += f"; general kernels for {', '.join(left)}"
        return ops, mixers, description

    def _check_deterministic(self) -> None:
        if self.kernels != "auto":
            reason = f"--kernels {self.kernels}"
        elif self.target != HOPPER:
            reason = f"{self.device.name}, since it needs a Hopper card"
        elif self.dtype != torch.bfloat16:
            reason = "float16 on a GPU; pass --dtype bfloat16"
        elif uncovered := uncovered_part(self.spec, self.limits, self.device):
            reason = f"{uncovered} on a GPU"
        else:
            return
        raise StartupError(f"--deterministic does not work with {reason}")

    def _left_to_general(self, tuning: Tuning, mixers: Mixers) -> list[str]:
        left = [
            f"{each.name} at up to {tokens} tokens"
            for each, tokens, schedule in self._schedules(tuning)
            if schedule is None
        ]
        if self.target.has_wgmma:
            left += [
                f"{each.name} above {max(TOKEN_SIZES)} tokens"
                for each in self.spec.distinct_products
                if each.epilogue is not Epilogue.LOGITS and not self._matmul(each)
            ]
        else:
            left += [f"products above {max(TOKEN_SIZES)} tokens", "prompt attention"]
        if not all(map(self._covers_experts, self.spec.distinct_experts.values())):
            left.append("experts")
        if any(isinstance(each, GeneralAttention) for each in mixers.values()):
            left.append("decode attention")
        if self.spec.recurrent and not self._covers_recurrence(self.spec.recurrent):
            left.append("decoding in recurrent layers")
        return left

    def short_tilings(self, tuning: Tuning) -> dict[Product, Tiling]:
        """For all products or for none, since GEMVs among them were slower."""
        products = self.spec.distinct_products
        tilings = {
            each: tiling
            for each in products
            if tuning.short_gemm is True and (tiling := short_tiling(each, self.device.sm_count))
        }
        return tilings if self.target.has_wgmma and len(tilings) == len(products) else {}

    def _schedules(self, tuning: Tuning) -> list[tuple[Product, int, Schedule | None]]:
        """Those that the GEMM leaves to the GEMV."""
        short = self.short_tilings(tuning)
        return [
            (each, tokens, schedules.get(each.name))
            for tokens, schedules in tuning.schedules.items()
            for each in self.spec.distinct_products
            if tokens != ShortMatmul.tokens or each not in short
        ]

    def ops(self, tuning: Tuning) -> CudaOps:
        products, sm_count = self.spec.distinct_products, self.device.sm_count
        size, has_post_norms = self.spec.hidden_size, self.spec.layers[0].post_norms
        # All that it has over the general kernel is PDL.
        our_norm_add = has_post_norms and self.target.dependent_launch and NormAdd.covers(size)
        with ThreadPoolExecutor() as pool:
            experts = [
                pool.submit(_cached_experts, *each, self.limits.spare_row, sm_count)
                for each in self.spec.distinct_experts.items()
                if self._covers_experts(each[1])
            ]
            matmuls = pool.map(self._matmul, products)
            matvecs = [
                pool.submit(cached_matvec, each, tokens, schedule, sm_count, self.target)
                for each, tokens, schedule in self._schedules(tuning)
                if schedule
            ]
            short = [
                pool.submit(_short_matmul, *each, sm_count)
                for each in self.short_tilings(tuning).items()
            ]
        return self._ops(
            [each.result() for each in matvecs] + [each.result() for each in short],
            filter(None, matmuls),
            [each.result() for each in experts],
            NormAdd(size, self.spec.norm_eps) if our_norm_add else None,
            dependent_launch=self.target.dependent_launch,
        )

    def _matmul(self, product: Product) -> Matmul | None:
        return _fitted_matmul(product, self.device.sm_count) if self.target.has_wgmma else None

    def _covers_experts(self, products: tuple[Product, ...]) -> bool:
        return self.target.has_wgmma and HopperExperts.covers(products)

    def _covers_recurrence(self, spec: DeltaNetSpec) -> bool:
        return self.target == HOPPER and DeltaStep.covers(spec)

    @property
    def _flash_attention(self) -> Version:
        return "fa3" if self.target.has_wgmma else "fa2"

    @property
    def _ops(self) -> partial[CudaOps]:
        fp8_cores = self.device.capability >= _ADA
        return partial(CudaOps, fp8_cores=fp8_cores, spare_row=self.limits.spare_row)

    def mixers(self, tuning: Tuning) -> Mixers:
        part_tokens = tuning.attention_part_tokens if tuning.attention == "headrace" else None
        specs, version = self.spec.attention_kinds, self._flash_attention
        mixers = Mixers({each: self._attention(each, version, part_tokens) for each in specs})
        mixers.recurrence = self._recurrence()
        return mixers

    def _recurrence(self) -> CudaRecurrence | None:
        if not (spec := self.spec.recurrent):
            return None
        general = self.path.why_general or not self._covers_recurrence(spec)
        kernel = GeneralStep if general else DeltaStep
        step = kernel(spec, self.device.sm_count)
        scan_stages = 3 if self.target == HOPPER else 2  # as shared memory allows
        return CudaRecurrence(spec, self.limits, self.device, step, scan_stages)

    def _attention(
        self, spec: AttentionSpec, for_chunks: Version, part_tokens: int | None = None
    ) -> Attention:
        """Ours if given `part_tokens`, the shortest part of a history, or else the general one."""
        heads = Heads(spec, self.limits, self.device, self.device.sm_count, self.target)
        if part_tokens and heads.have_kernels:
            ours = HopperAttention if self.target.has_wgmma else PortableAttention
            return ours(heads, part_tokens)
        return GeneralAttention(heads, self.dtype, for_chunks)
