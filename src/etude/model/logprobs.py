"""Log-probs of chosen tokens, a chunk of rows at a time: a tokens x vocabulary tensor is never held."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.kernels.cpu.products import matmul
from etude.kernels.cpu.rows import softmax_
from etude.model.backend import matmul_dtype, return_freed_memory
from etude.model.decoder import soft_cap
from etude.model.linear import apply_linear
from etude.model.recompute import mlp_tokens

_NEGLIGIBLE_LOGPROB = -1e3  # in place of a banned token's, so that 0 x -inf never arises


def ban(logits: Tensor, tokens: Sequence[int]) -> Tensor:
    """Sets the logits of these tokens to -inf, in place."""
    for run in _runs(tuple(tokens)):
        logits[..., run] = -torch.inf
    return logits


@cache
def _runs(tokens: tuple[int, ...]) -> list[slice]:
    """Joins consecutive ids, since a head may have a thousand rows past its tokenizer's last."""
    runs = [list(run) for _, run in groupby(enumerate(sorted(tokens)), key=lambda pair: pair[1] - pair[0])]
    return [slice(run[0][1], run[-1][1] + 1) for run in runs]


def pick_logprobs(logits: Tensor, tokens: Tensor, temperature: float, banned: Sequence[int], entropy: bool) -> Tensor:
    """Returns [rows, 1] log-probs of `tokens` or, with `entropy`, [rows, 2] with each row's entropy beside them."""
    every = ban(logits.float() / temperature, banned).log_softmax(-1)
    picked = every.gather(-1, tokens[:, None])
    if not entropy:
        return picked
    finite = every.clamp(min=_NEGLIGIBLE_LOGPROB)
    return torch.cat([picked, -(every.exp() * finite).sum(-1, keepdim=True)], dim=1)


def head_logprobs(
    hidden: Tensor,
    head: Any,
    tokens: Tensor,
    temperature: float,
    softcap: float | None,
    banned: Sequence[int],
    entropy: bool,
    rows: int,
) -> Tensor:
    """Returns columns as `pick_logprobs` does, from the logits of `rows` states at a time."""
    plain = type(head) is nn.Linear and head.bias is None and softcap is None
    if plain and not head.weight.requires_grad and not entropy:
        arguments = (hidden, head.weight, tokens, temperature, rows, banned)
        logprobs: Tensor = _FrozenHead.apply(*arguments)  # type: ignore[no-untyped-call]
        return logprobs[:, None]

    def chunk_logprobs(states: Tensor, chosen: Tensor) -> Tensor:
        return pick_logprobs(soft_cap(apply_linear(head, states), softcap), chosen, temperature, banned, entropy)

    chunks = zip(hidden.split(rows), tokens.split(rows), strict=True)
    return torch.cat([checkpoint(chunk_logprobs, *chunk, use_reentrant=False) for chunk in chunks])


class _FrozenHead(torch.autograd.Function):
    """A log-prob's gradient in its hidden state is (W[token] - p W) / temperature, whatever the loss.

    That is as small as the state, so it is taken while the probabilities are at hand, and no logit is computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: float, rows: int, banned: Sequence[int]
    ) -> Tensor:
        dtype = matmul_dtype(hidden.device, hidden.dtype)
        weight = weight if hidden.is_cpu and dtype == torch.float32 else weight.to(dtype)  # `matmul` widens as it reads
        # Reused, because fresh memory of this size costs more in page faults than the arithmetic on it.
        chunk = hidden.new_empty(min(rows, len(hidden)), len(weight), dtype=dtype)
        logprobs, grads = [], []
        for states, chosen in zip(hidden.to(dtype).split(rows), tokens[:, None].split(rows), strict=True):
            if hidden.is_cpu and len(hidden) > mlp_tokens(hidden.device):
                return_freed_memory()  # or glibc would keep the scratch memory of each of oneDNN's products
            logits = ban(matmul(states, weight.T, out=chunk[: len(states)]), banned)
            picked = logits.gather(1, chosen)[:, 0].float()
            largest, normaliser, _ = softmax_(logits, temperature)
            logprobs.append((picked - largest) / temperature - normaliser)
            if ctx.needs_input_grad[0]:
                # p - 1 is formed before any rounding: a confident token's gradient is all in that difference.
                grads.append(matmul(logits.scatter_(1, chosen, logprobs[-1].expm1()[:, None].to(dtype)), weight))
        if grads:
            ctx.save_for_backward(torch.cat(grads).float() / -temperature)
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None, None, None
