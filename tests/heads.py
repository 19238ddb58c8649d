"""Draft heads in plain PyTorch, on transformers' models: what the worker's drafts must equal.

Nothing is cached, so every draft is computed from the whole history. A history ends with the token
that the model has just drawn, and has not read yet.
"""

import json
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.checkpoints import edit_config, edit_tensors, randomize


class Head(nn.Module):
    def states(self, model, tokens):
        """What the head takes from the model, for each of `tokens`: [batch, tokens, width]."""
        raise NotImplementedError

    def logits(self, model, history, states, count):
        """[count, vocabulary], from the states of all of `history` but its last token."""
        raise NotImplementedError

    @torch.no_grad()
    def drafter(self, model, tokens):
        """A function of a length and a count, which gives the drafts after `tokens[:length]`."""
        tokens = torch.tensor([tokens], device=model.device)
        states = self.states(model, tokens)

        @torch.no_grad()
        def drafts(length, count):
            logits = self.logits(model, tokens[:, :length], states[:, : length - 1], count)
            return logits.argmax(dim=-1).tolist()

        return drafts

    def drafts(self, model, history, count):
        return self.drafter(model, history)(len(history), count)


class MtpHead(Head):
    """Qwen3.5's. From a token's last state and the next token, it predicts the one after both."""

    def __init__(self, model):
        super().__init__()
        config, decoder = deepcopy(model.config), model.model
        config.layer_types, config.mlp_only_layers = ["full_attention"], []
        width, norm = config.hidden_size, type(decoder.norm)
        self.pre_fc_norm_embedding = norm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[0])(config, 0)])
        self.norm = norm(width, config.rms_norm_eps)

    def states(self, model, tokens):
        return model.model(tokens, use_cache=False).last_hidden_state  # after the final norm

    def forward(self, model, states, next_tokens):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(next_tokens))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], dim=-1))
        length = joined.shape[1]
        angles = model.model.rotary_emb(joined, torch.arange(length, device=joined.device)[None])
        causal = joined.new_full((1, 1, length, length), -torch.inf).triu(1)
        return self.norm(self.layers[0](joined, position_embeddings=angles, attention_mask=causal))

    def logits(self, model, history, states, count, choose=lambda logits, _: logits.argmax()):
        """`choose` takes a draft's logits and its position, and gives the token to go on from."""
        next_tokens, logits = history[:, 1:], []
        for position in range(history.shape[1], history.shape[1] + count):
            # The head's own output stands in for the state that the model has yet to compute.
            guessed = self(model, states, next_tokens)[:, -1:]
            logits.append(model.lm_head(guessed[0, 0]))
            states = torch.cat([states, guessed], dim=1)
            next_tokens = F.pad(next_tokens, (0, 1), value=int(choose(logits[-1], position)))
        return torch.stack(logits)

    def save(self, folder):
        """Adds the head to the model's own checkpoint, which must be of one file."""
        edit_tensors(folder, **self.state_dict(prefix="mtp."))
        edit_config(folder, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
        return folder

    @classmethod
    def load(cls, folder, model):
        tensors = load_file(folder / "model.safetensors").items()
        head = cls(model)
        head.load_state_dict({name[4:]: each for name, each in tensors if name.startswith("mtp.")})
        return head.to(model.device, model.dtype).eval()


class DFlashHead(Head):
    """Qwen3's layers, which fill in a block of masks after the newest token in one pass.

    Each layer's keys and values for the history come from the model's states, not from the layer
    below. A block attends to those and to all of itself, but a layer with a window is causal.
    """

    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.hidden_size
        self.taps = config.dflash_config["target_layer_ids"]
        self.block_size = config.block_size
        self.fc = nn.Linear(len(self.taps) * width, width, bias=False)
        self.hidden_norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, at) for at in layers)
        self.norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)

    @classmethod
    def fitting(cls, model, taps, mask_token_id, **fields):
        """A new head for `model`. `taps` number the layers whose outputs it reads, from 0."""
        target = model.config
        # For the last layer, transformers gives the final norm's output, and vLLM its input.
        assert max(taps) < target.num_hidden_layers - 1
        shared = "hidden_size", "vocab_size", "max_position_embeddings"
        config = Qwen3Config(
            architectures=["DFlashDraftModel"],
            dflash_config={"mask_token_id": mask_token_id, "target_layer_ids": [*taps]},
            num_target_layers=target.num_hidden_layers,
            **{name: getattr(target, name) for name in shared} | fields,
        )
        return cls(config).to(model.device)

    def states(self, model, tokens):
        states = model.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
        return torch.cat([states[1 + tap] for tap in self.taps], dim=-1)  # 0 is the embedding

    def forward(self, model, states, tokens, anchors):
        """[batch, anchors, block_size - 1, width]: a block for each position in `anchors`."""
        size, device = self.block_size, states.device
        blocks = tokens.gather(1, anchors)[..., None]
        blocks = F.pad(blocks, (0, size - 1), value=self.config.dflash_config["mask_token_id"])
        hidden = model.model.embed_tokens(blocks.flatten(1))
        context = self.hidden_norm(self.fc(states))

        past = torch.arange(context.shape[1], device=device).expand(len(context), -1)
        ahead = (anchors[..., None] + torch.arange(size, device=device)).flatten(1)
        positions = torch.cat([past, ahead], dim=1)
        angles, behind = self.rotary(hidden, positions), ahead[..., None] - positions[:, None]
        block = torch.arange(ahead.shape[1], device=device) // size
        sees_past = past[:, None] < anchors[:, block, None]
        sees_own = (block[:, None] == block).expand(len(context), -1, -1)
        sees = torch.cat([sees_past, sees_own], dim=-1)

        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            normed, mask = layer.input_layernorm(hidden), sees
            if kind == "sliding_attention":
                mask = sees & (behind >= 0) & (behind < self.config.sliding_window)
            hidden = hidden + _attend(layer.self_attn, context, normed, angles, mask[:, None])
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.norm(hidden.unflatten(1, (-1, size))[:, :, 1:])

    def logits(self, model, history, states, count):
        """The first `count` of a whole block. Set `block_size` for a shorter block."""
        assert count < self.block_size
        anchor = history.new_tensor([[history.shape[1] - 1]])
        return model.lm_head(self(model, states, history, anchor)[0, 0, :count])

    def save(self, folder):
        """It has no embedding, output head or tokenizer: those are the model's."""
        self.config.dtype = self.fc.weight.dtype
        self.config.save_pretrained(folder)
        save_file(self.state_dict(), folder / "model.safetensors", {"format": "pt"})
        return folder

    @classmethod
    def load(cls, folder, model):
        head = cls(Qwen3Config(**json.loads((folder / "config.json").read_text())))
        head.load_state_dict(load_file(folder / "model.safetensors"))
        for part in head.children():
            part.to(model.device, None if part is head.rotary else model.dtype)
        return head.eval()


def _attend(attention, context, blocks, angles, sees):
    def heads(projected):
        return projected.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)

    def rotated(vectors):
        cos, sin = (each[:, None, -vectors.shape[2] :] for each in angles)
        return vectors * cos + qwen3.rotate_half(vectors) * sin

    both = torch.cat([context, blocks], dim=1)
    queries = rotated(attention.q_norm(heads(attention.q_proj(blocks))))
    keys = rotated(attention.k_norm(heads(attention.k_proj(both))))
    values = heads(attention.v_proj(both))
    mixed = F.scaled_dot_product_attention(queries, keys, values, sees, enable_gqa=True)
    return attention.o_proj(mixed.transpose(1, 2).flatten(2))


def load_model(folder, device="cpu"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()


def tiny_mtp(folder):
    """Gives a random head to the checkpoint of `tiny_variant(folder, "qwen3.5")`, or its like."""
    return _randomized(MtpHead(load_model(folder))).save(Path(folder))


def tiny_dflash(folder, model_folder, taps=None, **overrides):
    """Saves a random head, whose MLP and rotation differ from a tiny model's."""
    model = load_model(model_folder)
    fields = {"num_hidden_layers": 2, "intermediate_size": 128, "block_size": 8}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    fields |= {"rope_theta": 500.0, "mask_token_id": 300}
    taps = taps or range(model.config.num_hidden_layers - 1)
    return _randomized(DFlashHead.fitting(model, taps, **fields | overrides)).save(Path(folder))


@torch.no_grad()
def _randomized(head):
    torch.manual_seed(1)
    for tensor in head.parameters():
        if tensor.ndim > 1:
            tensor.normal_(std=0.1)
    randomize(head)
    return head


def accepted_drafts(drafter, prompt, answer, count):
    """How many drafts each step of greedy decoding accepts, if `answer` is the model's own.

    The answer's first token comes from reading the prompt, which is not counted as a step. Each
    step then gives its accepted drafts and one token more, unless the answer ends before.
    """
    tokens, length, accepted = [*prompt, *answer], len(prompt) + 1, []
    while length < len(tokens):
        pairs = zip(drafter(length, count), tokens[length:], strict=False)
        accepted.append([*(draft == token for draft, token in pairs), False].index(False))
        length += accepted[-1] + 1
    return accepted


def tokens_a_step(head, model, prompts, answers, count):
    steps = sum(
        len(accepted_drafts(head.drafter(model, [*prompt, *answer]), prompt, answer, count))
        for prompt, answer in zip(prompts, answers, strict=True)
    )
    return sum(len(answer) - 1 for answer in answers) / steps
