"""Trains a DFlash head for SmolLM2-135M-Instruct on that model's own greedy answers.

python -m tests.bench.heads.dflash FOLDER WORK
"""

import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

from tests.bench.heads import answers, questions, training
from tests.checkpoints import real_checkpoint
from tests.heads import DFlashHead, load_model

TAPS, ANSWER_LENGTH, BLOCK_SIZE = [1, 14, 27], 64, 8
SHAPE = {"num_hidden_layers": 2, "intermediate_size": 768, "rope_theta": 10_000.0}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
_BATCHES = 14  # of the 24 that the prompts fill. Answering takes as long as training does.
_ANSWERS, _ANCHORS = 12, 20  # in a step, and in each of its answers
# Short blocks cost less, and the first drafts matter most.
_BLOCK_SIZES = [3, 3, 3, 5, 5, BLOCK_SIZE]
_DECAY = 0.6  # of the loss, from one draft to the next
_TEMPERATURE = 0.5  # The runners-up teach too, though only the likeliest token is accepted.
_STRANGERS = 256  # random tokens in each step's softmax, beside those that the answers have


def main(folder, work, steps):
    model = load_model(real_checkpoint(), training.DEVICE).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(real_checkpoint())

    def encoded(texts):
        chats = [[{"role": "user", "content": text}] for text in texts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    seen, held_out = questions.split()
    answers.record(model, encoded(seen), TAPS, ANSWER_LENGTH, _BATCHES, work / "answers")
    batches = answers.recorded(work / "answers", model.device)

    torch.manual_seed(0)
    mask = tokenizer.convert_tokens_to_ids("<empty_output>")
    head = DFlashHead.fitting(model, TAPS, mask, block_size=BLOCK_SIZE, **SHAPE)
    # A few features are far larger than the rest, above all in the first token.
    scales = batches[0]["states"][:, 1:].float().square().mean(dim=(0, 1)).rsqrt()
    vocabulary = torch.cat([each["likeliest"][..., 0].flatten() for each in batches]).unique()
    sizes = torch.tensor([len(each["tokens"]) for each in batches]).float()

    def losses():
        batch = batches[sizes.multinomial(1)]
        rows = torch.randperm(len(batch["tokens"]))[:_ANSWERS]
        head.block_size = _BLOCK_SIZES[torch.randint(len(_BLOCK_SIZES), ())]
        batch = {name: each[rows] for name, each in batch.items()}
        return _losses(model, head, scales, vocabulary, **batch)

    training.train(head, losses, steps, 1.5e-3, work)
    head.fc.weight.data *= scales
    head.bfloat16().save(folder)
    kinds = {"unseen occupations": held_out, "other subjects": questions.OTHERS}
    training.save_prompts(folder, {kind: encoded(texts) for kind, texts in kinds.items()})


def _losses(model, head, scales, vocabulary, tokens, states, likeliest, logits):
    device, embeddings = tokens.device, model.lm_head.weight
    anchors = torch.rand(len(tokens), ANSWER_LENGTH - 1).argsort()[:, :_ANCHORS].to(device)
    drafts = torch.arange(head.block_size - 1, device=device)
    outputs = head(model, states * scales, tokens, anchors + tokens.shape[1] - ANSWER_LENGTH)

    rows = torch.arange(len(tokens), device=device)[:, None, None]
    places = anchors[..., None] + 1 + drafts
    ends = likeliest[..., 0] == model.config.eos_token_id
    lengths = ANSWER_LENGTH - (ends.cumsum(dim=1) > ends).sum(dim=1)
    weights = (places < lengths[rows]) * _DECAY**drafts
    places = places.clamp(max=ANSWER_LENGTH - 1)

    # The whole output head would cost several times what the layers do.
    strangers = torch.randint(len(embeddings), (_STRANGERS,)).to(device)
    candidates = torch.cat([vocabulary, strangers]).unique()
    columns = torch.searchsorted(candidates, likeliest).clamp(max=len(candidates) - 1)
    logits = logits.masked_fill(candidates[columns] != likeliest, -torch.inf)
    wanted = (logits / _TEMPERATURE).softmax(dim=-1)[rows, places]
    got = F.linear(outputs, embeddings[candidates]).log_softmax(dim=-1)
    entropies = -(wanted * got.gather(-1, columns[rows, places])).sum(dim=-1)
    return (entropies * weights).sum()[None] / weights.sum()


if __name__ == "__main__":
    main(**vars(training.arguments(__doc__, steps=800)))
