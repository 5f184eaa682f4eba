"""Logits become tokens."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from etude.engines.draft import Draft
from etude.engines.interface import Sampling
from etude.errors import Diverged
from etude.model.logprobs import ban

_BLOCK = 256
_USUAL_NUCLEUS = 2048  # tokens to try first for top-p, since sorting them all is slow


def extend(drafts: Sequence[Draft], logits: Tensor, banned: Sequence[int]) -> None:
    """Adds a token to each draft, from its row of `logits`, which it may overwrite."""
    ban(logits, banned)
    start = 0
    for sampling, same in groupby(drafts, key=lambda draft: draft.request.sampling):
        run = list(same)
        uniforms = torch.tensor([draft.rng.random() for draft in run], device=logits.device)
        tokens, logprobs, entropies = choose(logits[start : start + len(run)], sampling, uniforms)
        start += len(run)
        for draft, token, logprob, entropy in zip(
            run, tokens.tolist(), logprobs.tolist(), entropies.tolist(), strict=True
        ):
            if math.isnan(entropy):
                raise Diverged("The model's logits are not finite. If it has been training, optim.lr is too high.")
            draft.add(token, logprob, entropy)


def choose(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row, with its log-prob and the row's entropy."""
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logprobs = logits.log_softmax(-1).clamp_(min=torch.finfo(torch.float32).min)  # so that 0 x -inf never arises
    probabilities = logprobs.exp()
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
    elif sampling.top_k is None and sampling.top_p == 1:
        tokens = _draw(probabilities, uniforms)
    else:
        kept, ids = probabilities.topk(min(sampling.top_k or _USUAL_NUCLEUS, logits.shape[1]))
        if sampling.top_p < 1:
            mass = sampling.top_p * (kept if sampling.top_k else probabilities).sum(-1, keepdim=True)
            if (kept.sum(-1, keepdim=True) < mass).any():
                kept, ids = probabilities.sort(descending=True)
            kept = kept * (kept.cumsum(-1) - kept < mass)
        tokens = ids.gather(1, _draw(kept, uniforms)[:, None])[:, 0]
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0], -probabilities.mul_(logprobs).sum(-1)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Inverts the cumulative sum: first over blocks of the vocabulary, then within one, as a long sum is slow."""
    if ragged := -weights.shape[1] % _BLOCK:
        weights = functional.pad(weights, (0, ragged))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    running = blocks.sum(-1).cumsum(-1)
    target = uniforms[:, None] * running[:, -1:]
    block = _first_above(running, target)
    before = functional.pad(running, (1, 0)).gather(1, block)
    within = blocks[torch.arange(len(blocks), device=blocks.device), block[:, 0]].cumsum(-1)
    return (block * _BLOCK + _first_above(within, target - before))[:, 0]


def _first_above(running: Tensor, target: Tensor) -> Tensor:
    """Never an entry of weight 0, even where rounding puts the target at or past the total."""
    last_with_weight = (running < running[:, -1:]).sum(-1, keepdim=True)
    return torch.minimum((running <= target).sum(-1, keepdim=True), last_with_weight)
