"""The decoder's steps in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.backends.plain import sampling
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.model.specs import SWIGLU, Glu
from headrace.worker.model.weights import (
    RESCORED,
    ExpertsWeights,
    Linear,
    MlpWeights,
    Norm,
    PostNorm,
    RoundedHead,
)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def glu(gate_up: Tensor, unit: Glu = SWIGLU) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    if unit.limit:
        gate, up = gate.clamp(max=unit.limit), up.clamp(-unit.limit, unit.limit)
    opening = torch.sigmoid(unit.slope * gate + (unit.cubic * gate**3 if unit.cubic else 0))
    return (gate * opening * (up + unit.up_offset)).to(gate_up.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def rescore(logits: Tensor, x: Tensor, norm: Norm, head: RoundedHead) -> Tensor:
    vocab = logits.shape[1]
    by_class = F.pad(logits, (0, -vocab % RESCORED), value=-torch.inf).unflatten(1, (-1, RESCORED))
    best = (by_class.argmax(dim=1) * RESCORED + torch.arange(RESCORED, device=x.device))[:, :vocab]
    exact = torch.einsum("tcd,td->tc", head.exact[best].float(), rms_norm(x.float(), norm))
    return logits.scatter_(1, best, soft_cap(exact * head.scale, head.cap))


def route(x: Tensor, experts: ExpertsWeights) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights in float32. Both are [tokens, chosen]."""
    spec, router = experts.spec, experts.router
    bias = None if router.bias is None else router.bias.float()
    logits = F.linear(rms_norm(x.float(), experts.router_norm), router.dense.float(), bias)
    weights, chosen = (logits[:, : spec.count] * router.scale).softmax(dim=1).topk(spec.chosen)
    if spec.renormalize:
        weights /= weights.sum(dim=1, keepdim=True)
    return chosen, weights if experts.scales is None else weights * experts.scales[chosen]


def _of_expert(x: Tensor, linear: Linear, index: int, held: int) -> Tensor:
    bias = None if linear.bias is None else linear.bias.view(held, -1)[index]
    return F.linear(x, linear.dense.unflatten(0, (held, -1))[index], bias)


class PlainOps:
    def embed(
        self, embedding: Tensor, scale: float, table: Tensor, places: Tensor, out: Tensor
    ) -> None:
        out.copy_(embedding[table[places[:, ROW], places[:, POSITION]]] * scale)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        return F.linear(rms_norm(x, norm), linear.dense, linear.bias)

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        return glu(self.norm_linear(x, norm, gate_up), gate_up.glu)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        residual.add_(F.linear(x, linear.dense, linear.bias), alpha=linear.scale)

    def mlp_add(self, x: Tensor, mlp: MlpWeights, residual: Tensor) -> None:
        self.linear_add(self.norm_glu(x, mlp.norm, mlp.gate_up), mlp.down, residual)

    def experts_add(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, residual: Tensor
    ) -> None:
        (chosen, weights), held = route(x, experts), experts.spec.held
        normed, total = rms_norm(x, experts.norm), torch.zeros_like(x, dtype=torch.float32)
        for expert in filter(held.__contains__, chosen.unique().tolist()):
            tokens, choices = torch.where(chosen == expert)
            at = held.index(expert), len(held)
            activated = glu(_of_expert(normed[tokens], experts.gate_up, *at), experts.gate_up.glu)
            result = _of_expert(activated, experts.down, *at)
            total[tokens] += weights[tokens, choices, None] * result
        if experts.shared:
            self.mlp_add(x, experts.shared, shared := torch.zeros_like(x))
            logit = rms_norm(x.float(), experts.router_norm) @ experts.router.dense[-1:].T.float()
            residual.addcmul_(shared, logit.sigmoid())
        residual.add_(total, alpha=experts.down.scale)

    def norm_add(self, updates: list[Tensor], post_norm: PostNorm, residual: Tensor) -> None:
        parts = [each.float() for each in updates]
        if post_norm.of_updates:
            parts = list(map(rms_norm, parts, post_norm.of_updates))
        total = residual + rms_norm(torch.stack(parts).sum(dim=0), post_norm.norm)
        residual.copy_(total if post_norm.scale is None else total * post_norm.scale)
        for each in updates:
            each.zero_()

    def tap(self, states: Tensor, out: Tensor) -> None:
        out.copy_(states)

    def join(self, embedded: Tensor, states: Tensor, norms: list[Norm]) -> Tensor:
        of_embedded, final, of_states = norms
        halves = rms_norm(embedded, of_embedded), rms_norm(rms_norm(states, final), of_states)
        return torch.cat(halves, dim=1)

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = soft_cap(self.norm_linear(x, norm, head).float() * head.scale, head.cap)
        return rescore(logits, x, norm, head) if isinstance(head, RoundedHead) else logits

    mask = staticmethod(sampling.mask_tokens)
    penalize = staticmethod(sampling.penalize)
    draw = staticmethod(sampling.draw_tokens)
    logprobs = staticmethod(sampling.logprobs)
