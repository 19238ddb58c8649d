"""The kernels as Ampere and Ada get them. They run on the emulator, and on any GPU."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
import torch
from triton import knobs

from headrace.worker.backends.cuda.tuning import default_tuning
from headrace.worker.base.packed import FP8, Packing, to_fp8
from headrace.worker.kernels.attention import decode_attention
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.rotate import Rotate
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Matvec, Schedule, default_schedule
from headrace.worker.kernels.runtime.target import portable
from headrace.worker.loading.config import read_spec
from headrace.worker.model.specs import Epilogue, Product
from tests.bench.shapes import shape_fields
from tests.worker.devices import HAS_GPU
from tests.worker.kernels.attention.test_decode_attention import Case
from tests.worker.kernels.attention.test_whole_steps import (
    LIMITS,
    SHAPES,
    check,
    check_every_kind_of_step,
    make_batch,
)
from tests.worker.kernels.twins import attention_spec, check_product

TARGET = portable(torch.cuda.get_device_capability() if HAS_GPU else (8, 9))
ADA_SHARED_BYTES = 101_376


@pytest.mark.parametrize(
    ("packing", "epilogue", "outputs", "inputs", "bias", "tokens", "stage_units"),
    [
        (None, Epilogue.STORE, 214, 32 * 41, True, 8, 4),
        (None, Epilogue.GLU, 2 * 37, 32 * 163, False, 16, 5),
        (None, Epilogue.ADD, 70, 32 * 171, True, 16, 3),
        (None, Epilogue.ADD, 1000, 32, False, 8, 1),
        (Packing(8, floating=True), Epilogue.LOGITS, 214, 32 * 19, False, 16, 4),
        (Packing(4, 128), Epilogue.GLU, 2 * 373, 32 * 26, False, 8, 4),
        (Packing(4, 32), Epilogue.ADD, 130, 32 * 251, False, 16, 2),
        (Packing(3, 64), Epilogue.ADD, 58, 32 * 164, False, 8, 1),
    ],
    ids=str,
)
def test_matvec(device, packing, epilogue, outputs, inputs, bias, tokens, stage_units):
    product = Product("odd", epilogue, outputs, inputs, 1e-6, bias, packing)
    kernel = Matvec(product, tokens, Schedule(1, stage_units), 3, TARGET)
    check_product(device, kernel, product, batches=[1, tokens])


def test_a_norm_too_wide_for_one_block_gets_no_schedule():
    product = Product("wide", Epilogue.STORE, 64, 8192, 1e-6)
    assert default_schedule(product, 8, TARGET)
    assert default_schedule(product, 16, TARGET) is None


def test_decode_attention(device):
    """At this head size the ring has only two stages."""
    case = Case(device, 4, 1, 128, sm_count=3, target=TARGET)
    case.check([1, 17, 65, 300])
    case.check([641])


def test_every_bfloat16_rounds_to_fp8_as_in_torch(device):
    """Values are stored as they come, so the pool shows the conversion alone."""
    values = (
        torch.arange(1 << 16, device=device.torch).short().view(torch.bfloat16).view(16, 8, 512)
    )
    heads = Heads(attention_spec(8, 8, 512, fp8_kv=True), LIMITS, device, 1, TARGET)
    qkv = torch.cat([values.new_zeros(16, 16, 512), values], dim=1)
    places = torch.arange(16, dtype=torch.int32, device=device.torch).repeat(3, 1).T.contiguous()
    kv = values.new_zeros(1, 2, 8, 16, 512).to(FP8)
    Rotate(heads)(qkv, None, places, kv)
    stored, expected = kv[0, 1].float().transpose(0, 1), to_fp8(values).float()
    torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def importable(monkeypatch):
    """The backend imports FlashInfer, which needs a GPU. A soft cap keeps it from being run."""
    if not HAS_GPU:
        monkeypatch.setitem(sys.modules, "flashinfer", Mock())


def test_which_kernel_takes_which_runs(device, importable):
    from headrace.worker.backends.cuda.attention import PortableAttention

    spec = attention_spec(2, 1, 64, fp8_kv=True, cap=2.0, sinks=True, gated=True)
    mixer = PortableAttention(Heads(spec, LIMITS, device, 4, TARGET), part_tokens=64)
    check(device, spec, mixer, make_batch([150, 2], [(9, 40)]))
    check(device, spec, mixer, make_batch([20], [(3, 40)]), padded_to=5)
    check(device, spec, mixer, make_batch([150, 2, 30]), padded_to=4)


@pytest.mark.parametrize(
    ("capability", "kernels", "dtype", "path"),
    [
        ((8, 0), "auto", torch.bfloat16, "portable path (sm_80), default schedules; general"),
        ((8, 6), "portable", torch.bfloat16, "portable path (sm_86)"),
        ((12, 0), "portable", torch.bfloat16, "portable path (sm_120)"),
        ((9, 0), "portable", torch.bfloat16, "portable path (sm_90)"),
        ((9, 0), "auto", torch.bfloat16, "Hopper path"),
        ((9, 0), "auto", torch.float16, "general path (our own kernels need bfloat16)"),
        ((9, 0), "general", torch.bfloat16, "general path (--kernels general)"),
        ((8, 9), "auto", torch.bfloat16, "portable path (sm_89)"),
        ((10, 0), "auto", torch.bfloat16, "general path (a card after Hopper"),
        ((8, 9), "general", torch.bfloat16, "general path (--kernels general)"),
        ((8, 9), "portable", torch.float16, "general path (our own kernels need bfloat16)"),
    ],
    ids=str,
)
def test_the_choice_of_kernels(importable, monkeypatch, tmp_path, capability, kernels, dtype, path):
    """For a hybrid with experts. The kernels' classes are mocks, so nothing is compiled."""
    from headrace.worker.backends.cuda import assembly

    ours = {"cached_matvec", "PortableAttention"}
    hoppers = {"_fitted_matmul", "_cached_experts", "HopperAttention", "DeltaStep"}
    mocks = {name: MagicMock() for name in ours | hoppers}
    for name, mock in mocks.items():
        monkeypatch.setattr(assembly, name, mock)
    monkeypatch.setattr(assembly, "CudaRecurrence", Mock())
    monkeypatch.setattr(assembly.GeneralAttention, "__init__", Mock(return_value=None))
    (tmp_path / "config.json").write_text(json.dumps(shape_fields("qwen3.5-35b-a3b")))
    card = Mock(capability=capability, sm_count=108)
    card.name = "A card"

    chosen = assembly.Assembly(read_spec(tmp_path), LIMITS, card, dtype, kernels)
    assert chosen.backend()[2].startswith(path)
    expected = {"portable": ours, "Hopper": hoppers | {"cached_matvec"}, "general": set()}
    assert {name for name, mock in mocks.items() if mock.called} == expected[path.split()[0]]
    if path.startswith("portable"):
        targets = {call.args[-1] for call in mocks["cached_matvec"].call_args_list}
        targets |= {call.args[0].target for call in mocks["PortableAttention"].call_args_list}
        assert targets == {portable(capability)}


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (12, 0)], ids=str)
def test_each_card_gets_sound_machine_code(device, tmp_path, capability):
    """Not every shape: from a hidden size of 5,120, packed weights spill a few words."""
    target = portable(capability)
    products = [
        Product("qkv", Epilogue.STORE, 16384, 5376, 1e-6, bias=True),
        Product("down", Epilogue.ADD, 8192, 28672, packing=Packing(4, 32)),
    ]
    kernels = [
        Matvec(each, 16, default_schedule(each, 16, target), 108, target)._kernel
        for each in products
    ]
    spec = attention_spec(32, 4, 128, qk_norm=True, fp8_kv=capability == (8, 0))
    kernels.append(decode_attention._compile(Heads(spec, LIMITS, device, 108, target), fused=True))
    for kernel in kernels:
        (cubin := tmp_path / "kernel.cubin").write_bytes(kernel._cubin)
        usage = subprocess.check_output(
            [knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True
        )
        assert " STACK:0 " in usage, "registers spill"
        assert kernel._shared_bytes <= ADA_SHARED_BYTES
        if capability >= (9, 0):
            # See `copy_row_once`: a descriptor is a pair of registers, and starts at an even one.
            code = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
            descriptors = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", code)
            assert descriptors and all(int(each) % 2 == 0 for each in descriptors)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("packing", [None, Packing(4, 128), Packing(8, floating=True)], ids=str)
@pytest.mark.parametrize("tokens", TOKEN_SIZES)
@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs"),
    [(Epilogue.STORE, 6144, 2560), (Epilogue.GLU, 24576, 5120), (Epilogue.ADD, 2560, 9728)],
)
def test_matvec_at_full_sizes(device, epilogue, outputs, inputs, tokens, packing):
    product = Product("full", epilogue, outputs, inputs, 1e-6, packing=packing)
    schedule = default_schedule(product, tokens, TARGET)
    kernel = Matvec(product, tokens, schedule, device.sm_count, TARGET)
    check_product(device, kernel, product, batches=[1, tokens])


@pytest.mark.needs_gpu
@pytest.mark.parametrize(
    ("name", "fp8_kv"), [("qwen3-30b", False), ("phi4-mini", False), ("gemma4", True)]
)
def test_attention_at_full_sizes(device, name, fp8_kv):
    from headrace.worker.backends.cuda.attention import PortableAttention

    spec = replace(SHAPES[name], fp8_kv=fp8_kv)
    heads = Heads(spec, LIMITS, device, device.sm_count, TARGET)
    check_every_kind_of_step(device, spec, PortableAttention(heads, part_tokens=64))


@pytest.mark.needs_gpu
def test_drafts_at_full_sizes(device):
    case = Case(device, 32, 8, 128, sm_count=device.sm_count, target=TARGET)
    case.check_drafts([40, 8185], width=5, slack=7)


QWEN3_4B = shape_fields(
    "qwen3-30b-a3b",
    model_type="qwen3",
    architectures=["Qwen3ForCausalLM"],
    hidden_size=2560,
    intermediate_size=9728,
    num_key_value_heads=8,
)


@pytest.mark.parametrize(
    ("fields", "changes", "kernels", "short"),
    [
        (QWEN3_4B, {}, "auto", True),
        (QWEN3_4B, {}, "portable", False),
        (QWEN3_4B, {"ranks": 2}, "auto", False),
        (QWEN3_4B, {"hidden_size": 1024}, "auto", False),
        (QWEN3_4B, {"packing": Packing(8)}, "auto", False),
        (QWEN3_4B | {"intermediate_size": 25600}, {}, "auto", False),
        (shape_fields("qwen3.5-4b"), {}, "auto", True),
        (shape_fields("qwen3.5-35b-a3b"), {}, "auto", False),
    ],
)
def test_which_models_take_the_gemm_at_16_tokens(
    importable, monkeypatch, tmp_path, fields, changes, kernels, short
):
    from headrace.worker.backends.cuda import assembly

    monkeypatch.setattr("headrace.worker.kernels.runtime.nvrtc._cubin", Mock())
    monkeypatch.setattr(assembly, "_fitted_matmul", lambda *_: None)
    monkeypatch.setattr(assembly, "cached_matvec", Matvec)  # caches must not keep these mocks
    monkeypatch.setattr(assembly, "_short_matmul", assembly._short_matmul.__wrapped__)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    spec = replace(read_spec(tmp_path), **changes)
    card = Mock(capability=(9, 0), sm_count=132)
    chosen = assembly.Assembly(spec, LIMITS, card, torch.bfloat16, kernels)
    ours = chosen.ops(default_tuning(spec, chosen.target))._matvecs.values()
    gemms = {(each.product.name, each.tokens) for each in ours if not isinstance(each, Matvec)}
    assert gemms == {(each.name, 16) for each in spec.distinct_products if short}
    assert len(ours) == 2 * len(spec.distinct_products)
