"""Draws tokens from logits in plain torch, for the CPU engine and the plain one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from etude.engines.interface import SamplingParams
from etude.engines.sequence import SequenceState
from etude.errors import Diverged
from etude.kernels.cpu.rows import softmax_
from etude.model.logprobs import ban

NOT_FINITE = "The model's logits are not finite. If it has been training, optim.lr is too high."
_BLOCK = 256
_USUAL_NUCLEUS = 2048  # tokens to try first for top-p, since sorting them all is slow


def extend(
    sequences: Sequence[SequenceState], logits: Tensor, banned: Sequence[int], rows: Sequence[int] | None = None
) -> None:
    """Adds a token to each sequence from its row of `logits`, which may be overwritten. Sequences may share a row."""
    ban(logits, banned)
    by_sampling: dict[SamplingParams, list[tuple[SequenceState, int]]] = {}
    for sequence, row in zip(sequences, range(len(sequences)) if rows is None else rows, strict=True):
        by_sampling.setdefault(sequence.request.sampling, []).append((sequence, row))
    for sampling, alike in by_sampling.items():
        uniforms = torch.tensor([sequence.rng.random() for sequence, _ in alike], device=logits.device)
        alike_rows = torch.tensor([row for _, row in alike], device=logits.device)
        drawn = (
            choose(logits, sampling, uniforms, alike_rows)
            if len(by_sampling) == 1
            else choose(logits[alike_rows], sampling, uniforms)
        )
        for (sequence, _), token, logprob, entropy in zip(alike, *(column.tolist() for column in drawn), strict=True):
            if math.isnan(entropy):
                raise Diverged(NOT_FINITE)
            sequence.add(token, logprob, entropy)


def choose(
    logits: Tensor, sampling: SamplingParams, uniforms: Tensor, rows: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a token, its log-prob and its row's entropy for each uniform number. `logits` may be overwritten."""
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    probabilities = logits.float()
    likeliest = probabilities.argmax(-1) if sampling.temperature == 0 else None
    entropies = softmax_(probabilities, sampling.temperature or 1)[2]
    if likeliest is not None:
        tokens = likeliest[rows]
    elif sampling.cuts:
        tokens = _draw(probabilities * (probabilities >= _least_kept(probabilities, sampling)), uniforms, rows)
    else:
        tokens = _draw(probabilities, uniforms, rows)
    return tokens, probabilities[rows, tokens].log(), entropies[rows]


def _least_kept(probabilities: Tensor, sampling: SamplingParams) -> Tensor:
    """Returns the smallest probability that passes every cut, as [rows, 1]. Tokens that tie with it pass too.

    As in transformers, top-p is a share of what top-k has kept, and min-p is a share of the largest probability.
    """
    least = sampling.min_p * probabilities.amax(-1, keepdim=True)
    if sampling.top_k is None and sampling.top_p == 1:
        return least
    likeliest = probabilities.topk(min(sampling.top_k or _USUAL_NUCLEUS, probabilities.shape[1])).values
    if sampling.top_k:
        least = torch.maximum(least, likeliest[:, -1:])
        probabilities = probabilities * (probabilities >= likeliest[:, -1:])
    if sampling.top_p < 1:
        mass = sampling.top_p * probabilities.sum(-1, keepdim=True)
        if (likeliest.sum(-1, keepdim=True) < mass).any():
            likeliest = probabilities.sort(descending=True).values
        kept = (likeliest.cumsum(-1) - likeliest < mass).sum(-1, keepdim=True)
        least = torch.maximum(least, likeliest.gather(1, (kept - 1).clamp(min=0)))
    return least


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
    """Returns the first index whose running sum passes the target, and never that of an entry of weight 0."""
    last_with_weight = (running < running[:, -1:]).sum(-1, keepdim=True)
    return torch.minimum((running <= target).sum(-1, keepdim=True), last_with_weight)
