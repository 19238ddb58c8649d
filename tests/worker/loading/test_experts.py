"""Experts load exactly, however they are stored."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.base.packed import FP4_SIZES, MXFP4, Quantized, round_to_nearest
from headrace.worker.loading import experts as loading
from headrace.worker.loading.checkpoint import Checkpoint, Reader, Span
from headrace.worker.loading.config import read_spec
from headrace.worker.loading.fill import load_weights
from headrace.worker.loading.layouts import StoredMatrix
from headrace.worker.loading.sharding import shard
from headrace.worker.start.choices import served_spec
from tests import packers
from tests.checkpoints import edit_config, edit_tensors, tiny_variant
from tests.worker.loading.test_layouts import LAYOUTS, scheme

SHAPE = {"hidden_size": 128, "head_dim": 128, "num_hidden_layers": 1, "moe_intermediate_size": 256}
MLP = "model.layers.0.mlp"
GATE = f"{MLP}.experts.{{}}.gate_proj"
KINDS = ["gate_proj", "up_proj", "down_proj"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_variant(tmp_path_factory.mktemp("original"), "qwen3-moe", **SHAPE)


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(loading, "_BATCH_ELEMENTS", 4 * 256 * 128)  # of the 6, so one is short
    return shutil.copytree(original, tmp_path / "changed")


def load(folder, packed=False, rank=None, **settings):
    spec, device = served_spec(folder, EngineSettings(**settings)), CpuDevice()
    device.keeps_packed = packed
    (spec,) = [spec] if rank is None else shard([spec], rank, 2)
    return load_weights(Checkpoint(folder), spec, device, torch.float32).layers[0].experts


def in_our_order(matrix_of, held=range(6)):
    """The matrices of gate_up, and of down."""
    return [
        [matrix_of(f"{MLP}.experts.{expert}.{kind}") for expert in held for kind in kinds]
        for kinds in (KINDS[:2], KINDS[2:])
    ]


def assert_holds(experts, expected):
    for linear, matrices in zip((experts.gate_up, experts.down), expected, strict=True):
        if isinstance(matrices[0], Quantized):
            packed = [each.packed() for each in matrices]
            assert linear.weight.codes.equal(torch.cat([each.codes for each in packed]))
            assert linear.weight.scales.equal(torch.cat([each.scales for each in packed], dim=1))
        else:
            assert torch.allclose(linear.weight, torch.cat(matrices), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "layout",
    [
        *("awq", "gptq-3", "gptq-4-short-last-group", "qwen-fp8"),
        *("compressed-int4-zeros", "compressed-fp8", "compressed-fp8-tensor"),
    ],
)
def test_each_layout_one_by_one(folder, layout):
    meant = LAYOUTS[layout](folder)
    assert_holds(load(folder), in_our_order(lambda module: meant[f"{module}.weight"]))
    reader, stored = Reader(Checkpoint(folder), CpuDevice()), read_spec(folder).stored

    def alone(module):
        spans = map(Span.all, meant[f"{module}.weight"].shape)
        return StoredMatrix(reader, stored, module, *spans).read()

    assert_holds(load(folder, packed=True, rank=1), in_our_order(alone, held=range(3, 6)))


def stack(folder, *suffixes):
    """Rewrites the experts as transformers holds them in memory."""
    tensors, stacked = load_file(folder / "model.safetensors"), {}
    for suffix in suffixes:
        gate_up, down = in_our_order(lambda module: tensors[f"{module}.weight{suffix}"])  # noqa: B023
        stacked[f"{MLP}.experts.gate_up_proj{suffix}"] = torch.cat(gate_up).unflatten(0, (6, -1))
        stacked[f"{MLP}.experts.down_proj{suffix}"] = torch.stack(down)
    edit_tensors(folder, *(name for name in tensors if ".experts." in name), **stacked)


def test_stacked_block_fp8(folder):
    meant = packers.block_fp8(folder)
    stack(folder, "", "_scale_inv")
    matrices = in_our_order(lambda module: meant[f"{module}.weight"], held=range(3, 6))
    assert_holds(load(folder, rank=1), matrices)


@pytest.mark.parametrize(("quantization", "stacked"), [("fp8", True), ("int8", False)])
def test_rounding_on_load_takes_a_batch_at_a_time_and_spares_the_router(
    folder, quantization, stacked, monkeypatch
):
    tensors, sizes = load_file(folder / "model.safetensors"), []
    if stacked:
        stack(folder, "")

    def rounding(rows, packing):
        sizes.append(rows.numel() // (256 * 128))
        return round_to_nearest(rows, packing)

    monkeypatch.setattr(loading, "round_to_nearest", rounding)
    experts = load(folder, packed=True, quantization=quantization)
    assert sizes == ([4, 4, 4, 4, 2] if stacked else [4, 4, 2, 2, 4, 2])
    packing = experts.down.weight.packing
    assert str(packing) == quantization
    rounded = in_our_order(lambda module: round_to_nearest(tensors[f"{module}.weight"], packing))
    assert_holds(experts, rounded)
    assert experts.router.weight.equal(tensors[f"{MLP}.gate.weight"])


def test_a_quantized_router_is_widened(folder):
    router = load_file(folder / "model.safetensors")[f"{MLP}.gate.weight"]
    packers.block_fp8(folder)
    codes, scale = (router * 8).to(torch.float8_e4m3fn), torch.tensor([[0.125]])
    edit_tensors(folder, **{f"{MLP}.gate.weight": codes, f"{MLP}.gate.weight_scale_inv": scale})
    assert load(folder, packed=True).router.weight.equal(codes.float() / 8)


def to_mxfp4(folder):
    """Returns the dense tensors, which transformers makes from the random blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, stored, meant = load_file(folder / "model.safetensors"), {}, {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        blocks[~tensors[name].any(dim=1).to(blocks.device)] = 0  # an output that is always zero
        scales = torch.randint(119, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, *meant, **stored)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return meant


def test_mxfp4_is_what_transformers_widens_it_to(tmp_path):
    dense = tiny_variant(tmp_path / "dense", "gpt-oss", num_hidden_layers=1)
    edit_tensors(dense, **to_mxfp4(folder := shutil.copytree(dense, tmp_path / "mxfp4")))
    expected, widened = load(dense, rank=1), load(folder, rank=1)
    packed = load(folder, packed=True, rank=1)
    values = torch.tensor([*FP4_SIZES, *(-size for size in FP4_SIZES)])
    for name in ("gate_up", "down"):
        theirs, ours, matrix = (getattr(each, name) for each in (expected, widened, packed))
        assert ours.weight.equal(theirs.weight) and matrix.bias.equal(theirs.bias)
        assert matrix.weight.packing == MXFP4
        # A word's even columns are in its low half, and the odd ones in its high half.
        codes = matrix.weight.codes[:, :, None] >> torch.tensor([0, 16, 4, 20, 8, 24, 12, 28]) & 15
        scales = (2.0 ** (matrix.weight.scales.T.int() - 127)).repeat_interleave(32, dim=1)
        assert (values[codes.flatten(1)] * scales).equal(theirs.weight)

    name = f"{MLP}.experts.down_proj_scales"
    edit_tensors(folder, **{name: torch.full((6, 64, 3), 255, dtype=torch.uint8)})
    with pytest.raises(StartupError, match=f"{name} is not finite"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (f"{GATE.format(2)}.scales", lambda scales: scales / 0, "is not finite"),
        (f"{GATE.format(5)}.qweight", lambda words: words[:-1], r"has shape \[15, 256\]"),
        (f"{GATE.format(6)}.qweight", lambda _: torch.ones(1), "has no place"),
    ],
)
def test_a_damaged_expert_is_named(folder, name, damage, cause):
    packers.autogptq(folder, 4)
    edit_tensors(folder, **{name: damage(load_file(folder / "model.safetensors").get(name))})
    with pytest.raises(StartupError, match=rf"model\.safetensors: {name} {cause}"):
        load(folder)


def test_autogptqs_biases_must_be_zeros(folder):
    packers.autogptq(folder, 4)
    edit_tensors(folder, **{f"{GATE.format(n)}.bias": torch.zeros(256) for n in range(6)})
    assert load(folder).gate_up.bias is None
    edit_tensors(folder, **{f"{GATE.format(4)}.bias": torch.ones(256)})
    with pytest.raises(StartupError, match="bias has no place"):
        load(folder)


def test_activation_order_is_refused_by_the_config_or_else_by_the_tensors(folder):
    packers.autogptq(folder, 4, act_order=True)
    with pytest.raises(StartupError, match=r"desc_act, actorder.* not supported for experts"):
        read_spec(folder)
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(StartupError, match=r"gate_proj\.qweight is in activation order"):
        load(folder)
    edit_config(folder, quantization_config=scheme(num_bits=4, group_size=32, actorder="group"))
    with pytest.raises(StartupError, match="not supported for experts"):
        read_spec(folder)
