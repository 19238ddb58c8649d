"""Checks that transformers' own generators draft what the reference does, with random heads.

python -m tests.bench.heads.peer    # needs transformers 5.27

Its MTP generator drafts one token for each layer of the head, so only first drafts are compared.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel
from transformers.generation import candidate_generator

from tests import heads
from tests.checkpoints import tiny_checkpoint, tiny_variant


def compare(name, generator, head, model, **options):
    get_candidates, errors = generator.get_candidates, []

    def checked(self, input_ids, **arguments):
        candidates, logits = get_candidates(self, input_ids, **arguments)
        if logits is not None:
            states = head.states(model, input_ids[:, :-1])
            expected = head.logits(model, input_ids, states, logits.shape[1])
            assert candidates[0, input_ids.shape[1] :].tolist() == expected.argmax(-1).tolist()
            errors.append((logits[0] - expected).abs().max().item())
        return candidates, logits

    prompt = torch.arange(10, 40)[None]
    with patch.object(generator, "get_candidates", checked):
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, max_new_tokens=24, do_sample=False, **options)
    assert max(errors) < 1e-4, errors
    print(f"{name}: the same drafts in {len(errors)} steps, and logits within {max(errors):.0e}")


def mtp(folder, variant):
    # It takes the class of its norms from the last layer, which has full attention when published.
    layer_types = ["linear_attention", "linear_attention", "full_attention"]
    model = heads.load_model(heads.tiny_mtp(tiny_variant(folder, variant, layer_types=layer_types)))
    head = heads.MtpHead.load(folder, model)
    # It reads the tensors as they are saved, but has other names for these fields.
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    compare(variant, candidate_generator.MTPCandidateGenerator, head, model, use_mtp=True)


def dflash(folder):
    model = heads.load_model(tiny_checkpoint(folder, num_hidden_layers=4))
    head = heads.DFlashHead.load(heads.tiny_dflash(folder / "head", folder, taps=[0, 2]), model)
    # Its only DFlash model is Muse Glimmer's, which has other names for two tensors.
    fields = head.config.to_dict() | head.config.dflash_config | {"sliding_window": 2048}
    del fields["model_type"]
    peer = MuseGlimmerAssistantModel(MuseGlimmerAssistantConfig(**fields)).eval()
    tensors = head.state_dict()
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    peer.load_state_dict(tensors)
    generator = candidate_generator.DFlashTokenCandidateGenerator
    compare("DFlash", generator, head, model, assistant_model=peer, speculation_type="dflash")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dflash(Path(folder, "dflash"))
        for variant in ("qwen3.5", "qwen3.5-moe"):
            mtp(Path(folder, variant), variant)
