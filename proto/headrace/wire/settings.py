"""The engine's settings. Each field is a flag of `headrace serve` and a `HEADRACE_*` variable."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

NGRAM = "ngram"
MAX_LORA_RANK = 512


class EngineSettings(Struct, frozen=True, kw_only=True):
    """A field's last annotation is its help. Where a field is None, the worker chooses."""

    device: Annotated[Literal["auto", "cpu", "cuda"], "where the model runs"] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        "number format; auto is 16 bits on a GPU, float32 on the CPU",
    ] = "auto"
    quantization: Annotated[
        Literal["fp8", "int8"] | None, "round the layers' weights to 8 bits as they load"
    ] = None
    random_weights: Annotated[
        bool, "for benchmarks: serve the model's shape without reading its weights"
    ] = False
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        "number format of the KV pool; auto is --dtype, fp8 holds twice as much",
    ] = "auto"
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=1 << 21)] | None,
        "most tokens in a prompt and its answer (default: the model's context)",
    ] = None
    max_running: Annotated[
        Annotated[int, Meta(ge=1, le=2048)] | None,
        "most requests in a batch (default: 256 on a GPU, 16 on the CPU)",
    ] = None
    max_batch_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 16)] | None,
        "most tokens computed in a step (default: 8192 on a GPU, 512 on the CPU)",
    ] = None
    max_step_ms: Annotated[
        Annotated[float, Meta(gt=0, le=3_600_000)] | None,
        "time that prompts may fill a step up to while others decode "
        "(default: by the load on the Hopper path, else no limit)",
    ] = None
    block_size: Annotated[Literal[8, 16, 32], "tokens in a KV block"] = 16
    kv_blocks: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 24)] | None,
        "blocks in the KV pool (default: what fits in memory)",
    ] = None
    gpu_memory_fraction: Annotated[
        float, Meta(gt=0, le=1), "share of the GPU's memory that the worker may use"
    ] = 0.9
    max_logprobs: Annotated[
        int, Meta(ge=0, le=256), "most top logprobs that a request may ask for"
    ] = 20
    prefix_cache: Annotated[bool, "reuse the KV of prefixes that were computed before"] = True
    kv_offload_gib: Annotated[
        float, Meta(ge=0, le=1 << 20), "host memory for blocks that leave the KV pool"
    ] = 0.0
    speculate: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        "where drafts come from: ngram, mtp, or the hub name or folder of a small model or a head",
    ] = None
    lora: Annotated[
        tuple[str, ...], "NAME=PATH: serve the PEFT adapter in a folder as the model NAME"
    ] = ()
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        "adapters that there is room for (default: those of --lora, and one more with --admin)",
    ] = None
    max_lora_rank: Annotated[
        int, Meta(ge=1, le=MAX_LORA_RANK), "highest rank that an adapter may have"
    ] = 64
    tensor_parallel: Annotated[
        int, Meta(ge=1, le=64), "workers that share the model, with a GPU each"
    ] = 1
    share_gpu: Annotated[
        bool, "for tests: put all workers on one GPU, over gloo, without graphs"
    ] = False
    pipeline_depth: Annotated[
        Literal[1, 2], "plans in flight; 2 keeps the GPU from waiting for Python"
    ] = 2
    kernels: Annotated[
        Literal["auto", "portable", "general"],
        "portable is what Ampere and Ada get, on any card; general only cuBLAS, Triton, FlashInfer",
    ] = "auto"
    deterministic: Annotated[
        bool, "give a request the same tokens and logprobs, bit for bit, whatever else runs"
    ] = False
    cuda_graphs: Annotated[bool, "replay steps from CUDA graphs"] = True
    step_timeout_s: Annotated[
        float, Meta(gt=0, le=86400), "a step that takes longer means a stuck worker"
    ] = 60.0
    admin: Annotated[bool, "also serve AdminService: pause, new weights, sleep, adapters"] = False
