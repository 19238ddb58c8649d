"""Batch-invariant kernels on Hopper: one kernel for each operation, whatever the batch.

docs/determinism.md has the order of each sum, and what this assumes of the hardware.
"""

from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.device import CudaDevice
from headrace.worker.backends.cuda.experts import HopperExperts, TiledExperts
from headrace.worker.backends.cuda.ops import CudaOps, key_of_call
from headrace.worker.backends.cuda.recurrence import CudaRecurrence
from headrace.worker.base.batch import Batch, Kind, Limits
from headrace.worker.kernels.attention.chunk_attention import ChunkAttention
from headrace.worker.kernels.attention.gate import Gate
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.invariant_attention import LARGEST_HEAD, InvariantAttention
from headrace.worker.kernels.attention.rotate import Rotate
from headrace.worker.kernels.attention.work import CHUNK_TILE, plan_chunks
from headrace.worker.kernels.experts.ends import Route
from headrace.worker.kernels.gemm.matmul import Matmul, invariant_tilings
from headrace.worker.kernels.norms.norm_add import NormAdd
from headrace.worker.kernels.recurrent.delta_step import DeltaStep
from headrace.worker.kernels.recurrent.work import runs_of
from headrace.worker.kernels.runtime.target import STRICT_HOPPER
from headrace.worker.model.seam import Mixers
from headrace.worker.model.specs import Epilogue, ExpertsSpec, ModelSpec, Product
from headrace.worker.model.weights import ExpertsWeights, HeadWeights, Linear


def uncovered_part(spec: ModelSpec, limits: Limits, device: CudaDevice) -> str | None:
    """Names a part of the model that has no batch-invariant kernel."""
    if (recurrent := spec.recurrent) and not DeltaStep.covers(recurrent):
        return f"recurrent heads of {recurrent.key_dim} by {recurrent.value_dim}"
    for each in spec.distinct_products:
        if each.packing:
            return f"{each.packing} weights"
        if not invariant_tilings(each, device.sm_count):
            return f"a matrix of {each.outputs} by {each.inputs} ({each.name})"
    for experts, products in spec.distinct_experts.items():
        if not (HopperExperts.covers(products) and Route.covers(products[0], experts)):
            return f"{experts.count} experts of {experts.each.size} by {spec.hidden_size}"
    for kind in spec.attention_kinds:
        if not Heads(kind, limits, device, device.sm_count).have_kernels:
            return f"{kind.heads} heads of {kind.head_dim} over {kind.kv_heads} KV heads"
    return None


def deterministic_backend(
    spec: ModelSpec, limits: Limits, device: CudaDevice
) -> tuple[CudaOps, Mixers]:
    sm_count, size = device.sm_count, spec.hidden_size
    with ThreadPoolExecutor() as pool:
        experts = [
            pool.submit(DeterministicExperts, *each, limits.spare_row, sm_count)
            for each in spec.distinct_experts.items()
        ]
        matmuls = pool.map(
            lambda each: Matmul(each, invariant_tilings(each, sm_count), sm_count, STRICT_HOPPER),
            spec.distinct_products,
        )
        mixers = Mixers()
        for kind in spec.attention_kinds:
            heads = Heads(kind, limits, device, sm_count, STRICT_HOPPER)
            mixers[kind] = DeterministicAttention(heads)
    if recurrent := spec.recurrent:
        step = DeltaStep(recurrent, sm_count)
        mixers.recurrence = DeterministicRecurrence(recurrent, limits, device, step, scan_stages=3)
    has_norm_add = spec.layers[0].post_norms and NormAdd.covers(size)
    norm_add = NormAdd(size, spec.norm_eps) if has_norm_add else None
    return DeterministicOps([], matmuls, [each.result() for each in experts], norm_add), mixers


class DeterministicOps(CudaOps):
    """The GEMM takes every product. All else already works on each token by itself."""

    def _ours(self, epilogue: Epilogue, x: Tensor, linear: Linear) -> Matmul:
        return self._matmuls[key_of_call(epilogue, linear)]


class DeterministicExperts(HopperExperts):
    """Our router takes any number of tokens. The grouped GEMM sums alike in all of its tilings."""

    grouped_shared_tokens = range(0)  # a shared expert rounds otherwise there

    def __init__(
        self, spec: ExpertsSpec, products: tuple[Product, ...], spare_row: int, sm_count: int
    ) -> None:
        super().__init__(spec, products, spare_row, sm_count, STRICT_HOPPER)
        assert self._route, "`uncovered_part` has checked the router"
        self._route.most_tokens = 1 << 30

    def arranged(self, experts: ExpertsWeights) -> ExpertsWeights:
        if not isinstance(arranged := super().arranged(experts), TiledExperts):
            raise StartupError(
                "--deterministic does not work with experts that are quantized in only some layers"
            )
        return arranged


class DeterministicRecurrence(CudaRecurrence):
    """Prompts too go a token at a time, since the chunked rule rounds by where its chunks begin."""

    def prepare(self, batch: Batch) -> None:
        self._speculative = batch.kind is Kind.SPECULATIVE
        self._short.upload(runs_of(batch))


class DeterministicAttention:
    """Stores all KV first, and then one kernel attends for prompts, decoding and drafts."""

    least_shared_saving: int | None = None
    reads_unwritten_slots = False

    def __init__(self, heads: Heads) -> None:
        self._spec, self._rotate = heads.spec, Rotate(heads)
        self._gate = Gate(heads) if heads.spec.gated else None
        self.follows_places = heads.spec.head_dim <= LARGEST_HEAD
        self._kernel = InvariantAttention(heads) if self.follows_places else _UncutAttention(heads)

    def prepare(self, batch: Batch) -> None:
        self._kernel.prepare(batch)

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        out = qkv.new_empty(len(qkv), self._spec.heads * self._spec.head_dim)
        self._rotate(qkv, heads.qk_norms, places, kv)
        self._kernel.attend(qkv, places, kv, heads.sinks, out)
        if self._gate:
            self._gate(qkv, out)
        return out

    def store(self, keys_values: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> None:
        self._rotate.store(keys_values, heads.qk_norms, places, kv)


class _UncutAttention:
    """Wide heads leave no room for a running total, so one block walks each whole history."""

    def __init__(self, heads: Heads) -> None:
        self._chunks, self._window = ChunkAttention(heads, prefixes=False), heads.spec.window

    def prepare(self, batch: Batch) -> None:
        runs, most_queries = slice(0, len(batch.counts)), self._chunks.most_queries
        self._chunks.prepare(plan_chunks(batch, runs, most_queries, self._window, CHUNK_TILE))

    def attend(
        self, qkv: Tensor, places: Tensor, kv: Tensor, sinks: Tensor | None, out: Tensor
    ) -> None:
        self._chunks.attend(qkv, kv, out, sinks=sinks)
