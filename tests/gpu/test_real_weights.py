"""SmolLM2, whose residual reaches 25,000 on the first token while its median is 2."""

import pytest
import torch
from transformers import AutoTokenizer

from headrace.worker.kernels.gemm.matmul import Matmul, fitted_tilings
from headrace.worker.kernels.gemm.matvec import Matvec, default_schedule
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear, Norm
from tests.checkpoints import real_checkpoint
from tests.gpu.cases import Case
from tests.worker.engine import reference_logits, reference_model
from tests.worker.kernels.twins import assert_rows_close
from tests.worker.model.test_parity import STORY


@pytest.fixture(scope="module")
def story():
    return AutoTokenizer.from_pretrained(real_checkpoint()).encode(STORY)


@pytest.mark.hopper
def test_products_on_the_activations_of_the_most_extreme_layer(device, story):
    model = reference_model(real_checkpoint())
    states = model(torch.tensor([story[:40]]), output_hidden_states=True).hidden_states[:-1]
    index = max(range(len(states)), key=lambda each: states[each].abs().max())
    layer, x = model.model.layers[index], states[index][0].bfloat16()
    assert x.abs().max() > 1000 * x.abs().median()
    expected = layer.self_attn.q_proj(layer.input_layernorm(x.float())).to(device.torch)

    tensors = x, layer.input_layernorm.weight, layer.self_attn.q_proj.weight
    x, norm, weight = (each.to(device.torch, torch.bfloat16) for each in tensors)
    product = Product("real", Epilogue.STORE, *weight.shape, model.config.rms_norm_eps)
    matvec = Matvec(product, 16, default_schedule(product, 16), sm_count=3)
    matmul = Matmul(product, [min(fitted_tilings(product, 3))], sm_count=3)
    for kernel, tokens in [(matvec, 16), (matmul, 40)]:
        out = x.new_empty(tokens, len(weight))
        kernel(x[:tokens], Norm(norm, product.norm_eps), Linear(weight), out)
        assert_rows_close(out, expected[:tokens])


@pytest.mark.needs_gpu
@pytest.mark.parametrize("kernels", ["auto", "general"])
def test_the_whole_model_is_as_close_to_float32_as_transformers_is(kernels, story):
    """By the tokens' chances. Raw logits would mostly show a shift that is common to them all."""
    case, ours, theirs = Case(real_checkpoint(), kernels), [], []
    for prompts in ([story], [story[start:] for start in range(0, 100, 5)], [story * 9, story]):
        case.engine.forget()
        for prompt, answer in zip(prompts, case.engine.generate(prompts, 24, every=1), strict=True):
            exact, rounded = (
                reference_logits(model, prompt, answer.tokens).softmax(dim=1)
                for model in (case.exact, case.theirs)
            )
            chances = torch.stack(answer.logits).softmax(dim=1)
            ours.append((chances - exact).abs().sum(dim=1))
            theirs.append((rounded - exact).abs().sum(dim=1))
            drawn = chances.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
            assert (drawn > 0.9 * chances.amax(dim=1)).all()
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"mean {ours.mean():.4f} and worst {ours.max():.4f}; {theirs.mean()=}, {theirs.max()=}")
    assert ours.mean() < theirs.mean() and ours.max() < 1.5 * theirs.max()
