"""The engine's settings. Each field is a flag of `headrace serve` and a `HEADRACE_*` variable."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

NGRAM = "ngram"


class EngineSettings(Struct, frozen=True, kw_only=True):
    """What the scheduler and the worker are started with. The worker decides what is None."""

    device: Annotated[Literal["auto", "cpu", "cuda"], Meta(description="where the model runs")] = (
        "auto"
    )
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(description="number format; auto is 16 bits on a GPU, float32 on the CPU"),
    ] = "auto"
    quantization: Annotated[
        Literal["fp8", "int8"] | None,
        Meta(description="round the layers' weights to 8 bits as they load"),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        Meta(description="number format of the KV pool; auto is --dtype, fp8 holds twice as much"),
    ] = "auto"
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=1 << 21)] | None,
        Meta(description="most tokens in a prompt and its answer (default: the model's context)"),
    ] = None
    max_running: Annotated[
        Annotated[int, Meta(ge=1, le=2048)] | None,
        Meta(description="most requests in a batch (default: 256 on a GPU, 16 on the CPU)"),
    ] = None
    max_batch_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 16)] | None,
        Meta(description="most tokens computed in a step (default: 8192 on a GPU, 512 on the CPU)"),
    ] = None
    block_size: Annotated[Literal[8, 16, 32], Meta(description="tokens in a KV block")] = 16
    kv_blocks: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 24)] | None,
        Meta(description="blocks in the KV pool (default: what fits in memory)"),
    ] = None
    gpu_memory_fraction: Annotated[
        float, Meta(gt=0, le=1, description="share of the GPU's memory that the worker may use")
    ] = 0.9
    max_logprobs: Annotated[
        int, Meta(ge=0, le=256, description="most top logprobs that a request may ask for")
    ] = 20
    prefix_cache: Annotated[
        bool, Meta(description="reuse the KV of prefixes that were computed before")
    ] = True
    kv_offload_gib: Annotated[
        float,
        Meta(ge=0, le=1 << 20, description="host memory for blocks that leave the KV pool"),
    ] = 0.0
    speculate: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="where drafts come from: ngram, or a small model's hub name or folder"),
    ] = None
    tensor_parallel: Annotated[
        int, Meta(ge=1, le=64, description="workers that share the model, with a GPU each")
    ] = 1
    share_gpu: Annotated[
        bool, Meta(description="for tests: put all workers on one GPU, over gloo, without graphs")
    ] = False
    pipeline_depth: Annotated[
        Literal[1, 2], Meta(description="plans in flight; 2 keeps the GPU from waiting for Python")
    ] = 2
    kernels: Annotated[
        Literal["auto", "general"],
        Meta(description="general uses cuBLAS, Triton and FlashInfer alone, even on Hopper"),
    ] = "auto"
    cuda_graphs: Annotated[bool, Meta(description="replay steps from CUDA graphs")] = True
    step_timeout_s: Annotated[
        float, Meta(gt=0, le=86400, description="a step that takes longer means a stuck worker")
    ] = 60.0
