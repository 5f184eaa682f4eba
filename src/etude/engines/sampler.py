"""Logits become tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from etude.engines.draft import Draft
from etude.engines.interface import Sampling
from etude.errors import Diverged
from etude.kernels.rows import softmax_
from etude.model.logprobs import ban

_BLOCK = 256
_USUAL_NUCLEUS = 2048  # tokens to try first for top-p, since sorting them all is slow


def extend(drafts: Sequence[Draft], logits: Tensor, banned: Sequence[int], rows: Sequence[int] | None = None) -> None:
    """Adds a token to each draft, from its row of `logits`, which it may overwrite. Drafts may share a row."""
    ban(logits, banned)
    by_sampling: dict[Sampling, list[tuple[Draft, int]]] = {}
    for draft, row in zip(drafts, range(len(drafts)) if rows is None else rows, strict=True):
        by_sampling.setdefault(draft.request.sampling, []).append((draft, row))
    for sampling, alike in by_sampling.items():
        uniforms = torch.tensor([draft.rng.random() for draft, _ in alike], device=logits.device)
        own = torch.tensor([row for _, row in alike], device=logits.device)
        drawn = (
            choose(logits, sampling, uniforms, own)
            if len(by_sampling) == 1
            else choose(logits[own], sampling, uniforms)
        )
        for (draft, _), token, logprob, entropy in zip(alike, *(column.tolist() for column in drawn), strict=True):
            if math.isnan(entropy):
                raise Diverged("The model's logits are not finite. If it has been training, optim.lr is too high.")
            draft.add(token, logprob, entropy)


def choose(
    logits: Tensor, sampling: Sampling, uniforms: Tensor, rows: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each uniform, from its row, with its log-prob and the row's entropy. `logits` may be overwritten."""
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    probabilities = logits.float()
    likeliest = probabilities.argmax(-1) if sampling.temperature == 0 else None
    entropies = softmax_(probabilities, sampling.temperature or 1)[2]
    if likeliest is not None:
        tokens = likeliest[rows]
    elif sampling.top_k is None and sampling.top_p == 1:
        tokens = _draw(probabilities, uniforms, rows)
    else:
        kept, ids = probabilities.topk(min(sampling.top_k or _USUAL_NUCLEUS, logits.shape[1]))
        if sampling.top_p < 1:
            mass = sampling.top_p * (kept if sampling.top_k else probabilities).sum(-1, keepdim=True)
            if (kept.sum(-1, keepdim=True) < mass).any():
                kept, ids = probabilities.sort(descending=True)
            kept = kept * (kept.cumsum(-1) - kept < mass)
        tokens = ids[rows, _draw(kept, uniforms, rows)]
    return tokens, probabilities[rows, tokens].log(), entropies[rows]


def _draw(weights: Tensor, uniforms: Tensor, rows: Tensor) -> Tensor:
    """Inverts the cumulative sum: first over blocks of the vocabulary, then within one, as a long sum is slow."""
    if ragged := -weights.shape[1] % _BLOCK:
        weights = functional.pad(weights, (0, ragged))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    running = blocks.sum(-1).cumsum(-1)[rows]
    target = uniforms[:, None] * running[:, -1:]
    block = _first_above(running, target)
    before = functional.pad(running, (1, 0)).gather(1, block)
    within = blocks[rows, block[:, 0]].cumsum(-1)
    return (block * _BLOCK + _first_above(within, target - before))[:, 0]


def _first_above(running: Tensor, target: Tensor) -> Tensor:
    """Never an entry of weight 0, even where rounding puts the target at or past the total."""
    last_with_weight = (running < running[:, -1:]).sum(-1, keepdim=True)
    return torch.minimum((running <= target).sum(-1, keepdim=True), last_with_weight)
