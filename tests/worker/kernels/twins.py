"""Random inputs for a kernel and its plain twin, and the comparison of their outputs."""

import math

import torch

from headrace.worker.backends.plain.ops import PlainOps, soft_cap
from headrace.worker.base.packed import FP8, MXFP4, Packing, Quantized
from headrace.worker.model.rope import Rope
from headrace.worker.model.specs import AttentionSpec, Epilogue
from headrace.worker.model.weights import HeadWeights, Linear, Norm

# Three roundings to bfloat16's 8 bits: of an input, of the weights or the scores, of the result.
ROUNDING = 3 * 2.0**-9
OUTLIER = 30  # times a row's 90th percentile
MASSIVE = [3, 20, 21]  # features
PACKINGS = [
    Packing(8, floating=True),
    Packing(8, 128, floating=True),
    Packing(8),
    Packing(8, 64),
    Packing(4, 128),
    Packing(4, 32),
    Packing(3, 64),
    Packing(2, 256),
]


def attention_spec(heads, kv_heads, head_dim, qk_norm=False, window=None, fp8_kv=False, **more):
    """Its scale is not the usual one, so that no kernel can assume that."""
    rope = Rope(rope_type="default", rope_theta=1e4, original_max_position_embeddings=8200)
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "window": window}
    eps = 1e-6 if qk_norm else None
    return AttentionSpec(
        **sizes, scale=0.9 / head_dim**0.5, rope=rope, qk_norm_eps=eps, fp8_kv=fp8_kv, **more
    )


def random(device, *shape, scale=1.0):
    return (scale * torch.randn(shape, device=device.torch)).bfloat16()


def random_norm(device, size):
    return Norm(1 + random(device, size, scale=0.2), eps=1e-6)


def random_head_weights(device, spec):
    """Some sinks outweigh hundreds of keys, so one that is missed or counted twice shows."""
    norms = tuple(random_norm(device, spec.head_dim) for _ in "qk") if spec.qk_norm_eps else None
    sinks = torch.linspace(7, -1, spec.heads, device=device.torch).bfloat16()
    return HeadWeights(norms, sinks if spec.sinks else None)


def random_residual(device, tokens, size):
    """As in real models, a few features of the first token are ten thousand times the rest."""
    x = random(device, tokens, size, scale=3)
    x[0, MASSIVE] = x.new_tensor([25_000, -9_000, 4_000])
    return x


def residual_norm(device, size):
    """Its weights span two orders of magnitude, and all but mute the massive features."""
    weight = (10 ** torch.empty(size, device=device.torch).uniform_(-1.5, 0.5)).bfloat16()
    weight[MASSIVE] = 2.0**-12
    return Norm(weight, eps=1e-6)


def make_keys_extreme(kv, blocks):
    """A large constant in the slowest features, as a K bias gives, and one key that dominates."""
    keys = kv[:, 0].float()
    keys[..., -1] += 200
    keys[blocks[0], :, 0, :-1] *= 6
    kv[:, 0] = keys.to(kv.dtype)


def random_quantized(device, packing, outputs, inputs):
    """Every code and zero occurs, and neighbouring groups differ widely."""
    codes, zeros = (
        torch.randint(2**packing.bits, (outputs, columns), dtype=torch.uint8, device=device.torch)
        for columns in (inputs, packing.groups(inputs))
    )
    if packing == MXFP4:
        exponents = torch.randint(-2, 2, zeros.shape, device=device.torch)
        return Quantized(packing, codes, 2.0 ** (exponents - inputs.bit_length() // 2), 0 * zeros)
    if packing.fp8:
        codes[codes.view(FP8).float().isnan()], zeros = 0, 0 * zeros
    # FP8 checkpoints have scales in float32, and integer ones in 16 bits.
    scales = torch.randn(zeros.shape, device=device.torch).exp() * inputs**-0.5 / 2**packing.bits
    return Quantized(packing, codes, scales if packing.fp8 else scales.bfloat16().float(), zeros)


def poison(device, *shape, dtype=torch.bfloat16):
    return torch.full(shape, math.nan, dtype=dtype, device=device.torch)


def assert_rows_close(actual, expected, tolerance=ROUNDING):
    """Each row and its outliers by themselves, so that nothing large hides an error. NaN fails."""
    error, expected = actual.float() - expected.float(), expected.float()
    outliers = expected.abs() > OUTLIER * _typical_size(expected)
    for part in (outliers, ~outliers):
        assert ((error * part).norm(dim=-1) <= tolerance * (expected * part).norm(dim=-1)).all()


def _typical_size(rows):
    return rows.abs().kthvalue(math.ceil(0.9 * rows.shape[-1]), dim=-1, keepdim=True).values


def assert_stored(kv, exact):
    """FP8 has 4 bits, and steps of 2**-9 around zero."""
    if kv.dtype == FP8:
        torch.testing.assert_close(kv.float(), exact, rtol=2**-4 + ROUNDING, atol=2**-10 + 1e-5)
    else:
        assert_rows_close(kv, exact)


def check_product(device, kernel, product, batches):
    """Against the twin in float32, between poisoned rows, and twice for the same bits."""
    if product.packing:
        quantized = random_quantized(device, product.packing, product.outputs, product.inputs)
        weight, meant = quantized.packed(), quantized.dense()
    else:
        weight = meant = random(device, product.outputs, product.inputs, scale=product.inputs**-0.5)
    bias = random(device, product.outputs) if product.bias else None
    norm = residual_norm(device, product.inputs)
    if product.packing and product.epilogue is Epilogue.GLU:
        # With such unlike scales a few outputs outweigh the rest, and one may be a sum that nearly
        # cancels. Powers of two keep x times the norm exact, so that only the result is rounded.
        norm.weight.copy_(2 ** norm.weight.log2().round())
    exact, twin = (
        Linear(meant.float(), None if bias is None else bias.float(), product.scale, product.glu),
        PlainOps(),
    )
    for tokens in batches:
        x = random_residual(device, tokens, product.inputs)
        if product.epilogue is Epilogue.ADD:
            x = random(device, tokens, product.inputs, scale=3)
            residual = random_residual(device, tokens, product.outputs) / 4
            expected = residual.float()
            twin.linear_add(x.float(), exact, expected)
        elif product.epilogue is Epilogue.GLU:
            expected = twin.norm_glu(x.float(), norm, exact)
        else:
            expected = twin.norm_linear(x.float(), norm, exact) * product.scale
            expected = soft_cap(expected, product.cap)
        dtype = torch.float32 if product.epilogue is Epilogue.LOGITS else torch.bfloat16
        first, second = poison(device, 2, tokens + 2, expected.shape[1], dtype=dtype)
        for out in (first, second):
            if product.epilogue is Epilogue.ADD:
                out[1:-1] = residual
            kernel(x, norm, Linear(weight, bias), out[1:-1])
        assert_rows_close(first[1:-1], expected)
        assert first[[0, -1]].isnan().all()
        assert torch.equal(first[1:-1], second[1:-1])
