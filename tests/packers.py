"""Quantizes a tiny checkpoint in place with each format's own library.

Each function returns the matrices that the result stands for, by tensor name.
"""

import importlib
import json
import re
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config

from tests.checkpoints import edit_config
from tests.e2e.serving import ROOT, lacking

PACKERS = ROOT / ".venv" / "packers"
# Without a recurrent layer's narrow gates, which do not fill the libraries' words.
PROJECTION = re.compile(r".*_proj(_qkvz?|_z)?\.weight")


def import_alone(name):
    """One module, without its packages' __init__, which need an older transformers."""
    if not PACKERS.exists():
        lacking("AutoAWQ and AutoGPTQ, which `make test` fetches")
    stand_ins = {"accelerate": ModuleType("accelerate")}
    top = name.split(".")[0]
    for init in (PACKERS / top).rglob("__init__.py"):
        package = ModuleType(".".join(init.parent.relative_to(PACKERS).parts))
        package.__path__ = [str(init.parent)]
        stand_ins[package.__name__] = package
    with patch.dict(sys.modules, {**stand_ins, "awq.modules.triton.gemm": None}):
        return importlib.import_module(name)


def rewrite(folder, convert, **config):
    """`convert` takes a projection's weight to its stored tensors and the matrix they mean."""
    tensors, meant = load_file(folder / "model.safetensors"), {}
    for name in [*filter(PROJECTION.fullmatch, tensors)]:
        stored, meant[name] = convert(tensors.pop(name).float())
        for kind, each in stored.items():
            tensors[name.removesuffix("weight") + kind] = each.contiguous()
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return meant


def on_a_grid(weight, bits, groups):
    """A Linear near `weight`, and its scales and zeros. `groups` gives each column's group."""
    shape, top = (len(weight), int(groups.max()) + 1), 2**bits - 1
    scales = (4 * weight.std() / top * (1 + torch.rand(shape))).half().float()
    # Evenly around the middle. Clipping one side more gives all weights a common mean, and such
    # a model magnifies rounding until no two implementations agree.
    reach = min(2, top // 2)
    zeros = (torch.randint(-reach, reach, shape) + 2 ** (bits - 1)).float()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def autoawq(folder, group=32):
    packer = import_alone("awq.modules.linear.gemm").WQLinear_GEMM

    def convert(weight):
        linear, scales, zeros = on_a_grid(weight, 4, torch.arange(weight.shape[1]) // group)
        packed = packer.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        return packed.state_dict(), linear.weight.data

    return rewrite(folder, convert, quant_method="awq", bits=4, group_size=group, version="GEMM")


def gptq_linear(bits, group, inputs, outputs):
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    return module.QuantLinear(bits, group, inputs, outputs, bias=False)


def autogptq(folder, bits, group=32, act_order=False, v2=False):
    def convert(weight):
        outputs, inputs = weight.shape
        packer = gptq_linear(bits, group, inputs, outputs)
        groups = packer.g_idx
        if act_order:  # matrices with the same input get the same order
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        linear, scales, zeros = on_a_grid(weight, bits, groups)
        packer.pack(linear, scales, zeros.clone(), groups)
        stored = packer.state_dict()
        if v2:  # the library takes 1 from the zeros that it is given
            packer.pack(linear, scales, zeros + 1, groups)
            stored["qzeros"] = packer.qzeros
        return stored | {"scales": stored["scales"].half()}, linear.weight.data

    config = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": False}
    layout = "gptq_v2" if v2 else "gptq"
    return rewrite(folder, convert, quant_method="gptq", checkpoint_format=layout, **config)


def block_fp8(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config()
    owner = SimpleNamespace(quantization_config=config)

    def convert(weight):
        stored = Fp8Quantize(owner).convert({"m.weight": weight})
        codes, scales = stored["m.weight"], stored["m.weight_scale_inv"]
        meant = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, meant

    return rewrite(folder, convert, **json.loads(config.to_json_string()))


def as_stored(folder):
    """Modules named as in the file, with a Linear for each projection, also each expert's."""
    model = torch.nn.Module()
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, (*path, kind) = model, name.split(".")
        for step in path:
            if not hasattr(module, step):
                is_linear = "_proj" in step
                module.add_module(
                    step, torch.nn.Linear(1, 1, False) if is_linear else type(model)()
                )
            module = getattr(module, step)
        setattr(module, kind, torch.nn.Parameter(tensor.float(), requires_grad=False))
    return model


def compressed_tensors(folder, activations=None, ignore=(), **weights):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = as_stored(folder)
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", *ignore]}
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**config))
    quantized = {
        name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")
    }
    for module in quantized.values():
        low, high = module.weight.std() * (2 + torch.rand(2, *module.weight_scale.shape))
        scale, zero = calculate_qparams(-low, high, module.quantization_scheme.weights)
        module.weight_scale.data, module.weight_zero_point.data = scale.bfloat16().float(), zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: each.contiguous().clone() for name, each in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in quantized.items()}
