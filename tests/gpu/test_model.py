"""The whole worker on a GPU, on each path."""

import gc
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.plan import Join, Plan, Sampling
from headrace.worker.base.packed import FP8_MAX, Packing, round_to_nearest, to_fp8
from tests import packers
from tests.checkpoints import edit_tensors, tiny_checkpoint
from tests.gpu.cases import SETTINGS, SHAPE, VOCAB, Case
from tests.worker.engine import (
    Engine,
    kv_in_fp8,
    random_prompts,
    relative_error,
)
from tests.worker.kernels.twins import MASSIVE
from tests.worker.overflow import (
    check_that_an_overflow_fails_alone,
    check_that_stale_slots_are_never_read,
)

pytestmark = pytest.mark.needs_gpu

SMOLLM2 = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
PHI3 = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 96, "sliding_window": 511}
LATER_WINDOWS = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 1050}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
# Lengths, and steps between arrivals.
BATCHES = {
    "alone": ([128], 0),
    "three-rows-in-a-graph-of-four": ([5, 128, 33], 3),
    "thirteen-rows": (range(1, 300, 23), 1),
    "beyond-the-small-kernels": (range(10, 380, 10), 0),
    "a-long-chunk-beside-decoding": ([40, 2500], 3),
    "8192-tokens": ([8192], 0),
}


@pytest.fixture(scope="module", params=["auto", "portable", "general"])
def loaded(request, folder):
    return Case(folder, request.param)


@pytest.fixture
def case(loaded):
    loaded.engine.forget()
    return loaded


@pytest.fixture(scope="module")
def eager(loaded):
    return Engine(loaded.folder, kernels=loaded.kernels, cuda_graphs=False, **SETTINGS)


@pytest.mark.parametrize("name", BATCHES)
def test_accuracy_with_graphs_and_without(case, eager, name):
    lengths, every = BATCHES[name]
    prompts = random_prompts(lengths, VOCAB)
    eager.forget()
    graphed, plain = (each.generate(prompts, 20, every=every) for each in (case.engine, eager))
    case.check(prompts, graphed)
    case.check(prompts, plain)
    for one, other in zip(graphed, plain, strict=True):
        for step in range(20):
            assert relative_error(one.logits[step], other.logits[step]) < 0.03
            if one.tokens[step] != other.tokens[step]:
                break  # a near-tie, as `check` has shown


def test_chunked_preempted_and_cached(case):
    prompts = random_prompts([40, 128], VOCAB)
    case.engine.forget(max_batch_tokens=45, kv_blocks=14)
    case.check(prompts, case.engine.generate(prompts, 64))
    assert case.engine.scheduler.load().preemptions > 0
    (again,) = case.engine.generate(prompts[1:], 8)
    assert again.cached_tokens == 112
    case.check(prompts[1:], [again])


def test_a_shared_prefix(case):
    prefix, *tails = random_prompts([2048, *range(1, 100, 5)], VOCAB)
    prompts = [prefix + tail for tail in tails] + tails[:2]
    case.check(prompts, case.engine.generate(prompts, 24, every=1))


def test_a_few_tokens_behind_a_long_history(case):
    history, short, *turns = random_prompts([4100, 9, 13, 40, 1], VOCAB)
    case.engine.generate([history], 1)
    prompts = [history + turns[0], short, history + turns[1], history + turns[2]]
    answers = case.engine.generate(prompts, 8, every=2)
    assert answers[2].cached_tokens == 4096
    case.check(prompts, answers)


@pytest.mark.parametrize("lengths", [[3000], range(100, 1400, 100), range(10, 380, 10)])
def test_the_same_batch_gives_the_same_bits(case, lengths):
    runs = []
    for _ in range(4):
        case.engine.forget()
        answers = case.engine.generate(random_prompts(lengths, VOCAB), 40, Sampling(0.8, top_p=0.9))
        runs.append(torch.stack([row for answer in answers for row in answer.logits]))
    assert all(torch.equal(runs[0], run) for run in runs[1:])
    assert all(pool[:, 0].isfinite().all() for pool in case.engine.pools)


def test_plans_behind_a_delayed_stream_keep_their_own_inputs(case):
    prompts = random_prompts([70, 300, 1500, 9], VOCAB)
    run = case.engine.runner.run

    def delayed(plan):
        torch.cuda._sleep(40_000_000)
        return run(plan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(case.engine.runner, "run", delayed)
        patch.setattr(case.engine, "keep_logits", False)  # which would wait for each step
        late = case.engine.generate(prompts, 12, every=2)
    case.engine.forget()
    assert [each.tokens for each in late] == [
        each.tokens for each in case.engine.generate(prompts, 12, every=2)
    ]


def test_no_garbage_is_collected_during_a_capture(device):
    counter, collecting = torch.zeros(1, device=device.torch), []

    def launch():
        counter.add_(1)
        collecting.append(gc.isenabled())

    device.capture(launch)
    assert collecting == [True, False] and gc.isenabled()


def test_once_ready_no_step_compiles_or_waits_for_the_gpu(case, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw))
    monkeypatch.setattr(case.engine, "keep_logits", False)
    samplings = [
        Sampling(0.7, top_k=20, top_p=0.9),
        Sampling(1.0, repetition_penalty=1.2, min_tokens=3, stop_ids=(1,), logprobs=5),
        Sampling(prompt_logprobs=True),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        answers = case.engine.generate(random_prompts([7, 1100, 301], VOCAB), 9, samplings, every=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
    assert (len(answers[1].logprobs), len(answers[2].prompt_logprobs)) == (9, 300)


@pytest.mark.parametrize("kernels", ["auto", "general"])
def test_the_top_blocks_of_a_layer_past_two_to_the_31_elements(tmp_path, kernels):
    folder = tiny_checkpoint(tmp_path, dtype="bfloat16", **SHAPE | {"num_hidden_layers": 1})
    blocks = 2**31 // (2 * 2 * 16 * 128) + 100
    engine = Engine(folder, "cuda", kernels=kernels, max_running=2, kv_blocks=blocks)
    runner = engine.runner
    prompt = torch.tensor(*random_prompts([40], VOCAB), dtype=torch.int32).numpy().tobytes()
    states = []
    for first in (1, blocks - 2):
        join = Join(0, prompt, 40, Sampling(), [[first, first + 1, first + 2]])
        runner.run(Plan([join], [], [0], [0], [40], [True]))()
        runner.run(Plan([], [], [0], [40], [1], [True]))()
        states.append(runner.forward.hidden[0].clone())
    assert torch.equal(*states)
    assert torch.equal(engine.pool[:, 1:4], engine.pool[:, -3:])
    del engine, runner
    gc.collect()


@pytest.mark.parametrize(
    ("family", "dtype", "overrides", "block_size"),
    [
        ("llama", "bfloat16", {}, 8),
        ("qwen2", "bfloat16", {"num_attention_heads": 7, "num_key_value_heads": 1}, 32),
        ("llama", "bfloat16", SMOLLM2, 16),
        ("llama", "float16", SMOLLM2, 16),
        ("llama", "bfloat16", {"rope_parameters": LLAMA3}, 16),
        ("qwen3", "bfloat16", {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}, 16),
        ("mistral", "bfloat16", {"sliding_window": 300}, 16),
        ("phi3", "bfloat16", PHI3, 16),
        ("qwen2", "bfloat16", LATER_WINDOWS, 16),
        ("llama", "bfloat16", {"attention_bias": True, "mlp_bias": True}, 16),
    ],
)
@pytest.mark.parametrize("kernels", ["auto", "general"])
def test_other_models(tmp_path, kernels, family, dtype, overrides, block_size):
    folder = tiny_checkpoint(tmp_path, family, dtype, **SHAPE | overrides)
    Case(folder, kernels, block_size=block_size, max_running=256).check_a_mixed_batch()


@pytest.mark.hopper
def test_the_tiles_of_a_wide_model(tmp_path, caplog):
    """Qwen3-4B's widths, at which the GEMM has short tiles, tall ones, and further splits."""
    widths = {"hidden_size": 2560, "intermediate_size": 9728}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    overrides = widths | heads | {"num_hidden_layers": 2, "initializer_range": 0.02}
    with caplog.at_level("INFO", "headrace"):
        case = Case(tiny_checkpoint(tmp_path, dtype="bfloat16", **SHAPE | overrides), "auto")
    assert "GEMM from 9 tokens" in caplog.text
    for seed, lengths in enumerate([range(1, 300, 23), [12], [50], [100], [180], [250]]):
        prompts = random_prompts(lengths, VOCAB, seed=seed)
        case.check(prompts, case.engine.generate(prompts, 20))


@pytest.mark.parametrize("kernels", ["auto", "general"])
@pytest.mark.parametrize(("family", "overrides"), [("qwen3", {}), ("phi3", PHI3)])
def test_an_overflow_fails_alone(tmp_path, kernels, family, overrides):
    case = Case(tiny_checkpoint(tmp_path, family, "bfloat16", **SHAPE | overrides), kernels)
    for lengths in [(40, 9), (1500, 1100)]:
        case.engine.forget()
        check_that_an_overflow_fails_alone(case.engine, case.check, *lengths)
    check_that_stale_slots_are_never_read(case.engine, [5, 700, 33, 2203], max_batch_tokens=1100)


@pytest.mark.parametrize("kernels", ["auto", "portable", "general"])
def test_massive_activations_and_a_large_k_bias(tmp_path, kernels):
    folder = tiny_checkpoint(tmp_path, "qwen2", "bfloat16", **SHAPE)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0, MASSIVE] = 500
    for name, tensor in tensors.items():
        if name.endswith("norm.weight"):
            tensor.mul_(10 ** torch.empty(len(tensor)).uniform_(-1.5, 0.3))[MASSIVE] = 0.01
        elif name.endswith("k_proj.bias"):
            tensor[127::128] = 100
    edit_tensors(folder, **tensors)
    case = Case(folder, kernels)
    prompts = [[0, *each] for each in random_prompts([5, 700, 33, 1200], VOCAB)]
    case.check(prompts, case.engine.generate(prompts, 20, every=3))


@pytest.mark.parametrize("kernels", ["auto", "portable", "general"])
def test_an_fp8_pool(folder, kernels):
    case = Case(folder, kernels, kv_cache_dtype="fp8")
    case.their_rounding = kv_in_fp8
    case.check_a_mixed_batch()


@pytest.mark.parametrize("kernels", ["auto", "portable", "general"])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_quantized_checkpoint(tmp_path, kernels, bits):
    shape = SHAPE | {"intermediate_size": 1408, "num_hidden_layers": 2}
    meant = tiny_checkpoint(tmp_path / "meant", dtype="bfloat16", **shape)
    packed = shutil.copytree(meant, tmp_path / "packed")
    edit_tensors(meant, **packers.autogptq(packed, bits, 128, act_order=bits == 4))
    Case(packed, kernels, reference=meant).check_a_mixed_batch()


@pytest.mark.parametrize("kernels", ["auto", "general"])
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantizing_on_load(folder, kernels, quantization):
    def round_groups(_, inputs):
        groups = inputs[0].float().unflatten(-1, (-1, math.gcd(128, inputs[0].shape[-1])))
        scales = groups.abs().amax(dim=-1, keepdim=True) / FP8_MAX
        return (to_fp8(groups / scales).float() * scales).flatten(-2).to(inputs[0].dtype)

    case, fp8 = Case(folder, kernels, quantization=quantization), quantization == "fp8"
    for model in (case.exact, case.theirs):
        for linear in (each for name, each in model.named_modules() if name.endswith("_proj")):
            linear.weight.copy_(round_to_nearest(linear.weight, Packing(8, floating=fp8)).dense())
    # So few tokens that FP8 leaves the activations as they are.
    short = random_prompts([5, 33], VOCAB)
    case.check(short, case.engine.generate(short, 20, every=3))
    for name, linear in case.theirs.named_modules():
        if fp8 and name.endswith("_proj"):
            linear.register_forward_pre_hook(round_groups)
    case.check_a_mixed_batch()
