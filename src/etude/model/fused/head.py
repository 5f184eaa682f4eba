"""Log-probs of chosen tokens on a GPU, from float32 logits of a chunk of rows at a time.

Rounding a logit of 20 to bfloat16 would move its log-prob by up to 0.06.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from etude.kernels.ops import Ops
from etude.model.fused.projections import matmul_to


def head_logits(states: Tensor, weight: Tensor, bias: Tensor | None, banned: Tensor | None) -> Tensor:
    """Returns [rows, vocabulary] in float32, with -inf for the `banned` tokens."""
    logits = matmul_to(torch.float32, states, weight.T)
    if bias is not None:
        logits += bias
    return logits if banned is None else logits.index_fill_(1, banned, -torch.inf)


@dataclass(frozen=True)
class Scoring:
    ops: Ops
    temperature: float
    cap: float | None
    banned: Tensor | None
    chunk_rows: int
    entropy: bool
    """Whether the entropies are wanted too."""


def fused_logprobs(states: Tensor, head: Any, tokens: Tensor, scoring: Scoring) -> Tensor:
    """Returns a column of log-probs and, if asked for, one of entropies. `states` is [rows, width]."""
    columns: Tensor = _Logprobs.apply(states, head.weight, head.bias, tokens, scoring)  # type: ignore[no-untyped-call]
    return columns


class _Logprobs(torch.autograd.Function):
    """With a frozen head, a log-prob's gradient in its state does not depend on the loss, and is small.

    So it is taken while the logits are at hand. A head that trains, or an entropy, has them computed again instead.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, scoring: Scoring
    ) -> Tensor:
        ops, narrow, found = scoring.ops, weight.to(states.dtype), []
        at_once = ctx.needs_input_grad[0] and not (any(ctx.needs_input_grad[1:]) or scoring.entropy)
        grads = []
        for chunk, chosen in zip(states.split(scoring.chunk_rows), tokens.split(scoring.chunk_rows), strict=True):
            given = (head_logits(chunk, narrow, bias, scoring.banned), chosen, scoring.temperature, scoring.cap)
            found.append(ops.logprobs(*given))
            if at_once:
                grads.append(ops.logit_gradients(*given, found[-1], None, states.dtype) @ narrow)
            del given  # or two chunks of logits would be held while the next is computed
        facts = torch.cat(found, dim=1)
        ctx.scoring = None if at_once else scoring
        ctx.save_for_backward(*([torch.cat(grads)] if at_once else [states, weight, bias, tokens, facts]))
        return facts[: 2 if scoring.entropy else 1].T.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (scoring := ctx.scoring) is None:
            return grad * ctx.saved_tensors[0], None, None, None, None
        (states, weight, bias, tokens, facts), rows = ctx.saved_tensors, scoring.chunk_rows
        narrow, grads = weight.to(states.dtype), grad.T if scoring.entropy else torch.cat([grad.T, 0 * grad.T])
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        grad_states = []
        for start in range(0, len(states), rows):
            some = slice(start, start + rows)
            in_logits = scoring.ops.logit_gradients(
                head_logits(states[some], narrow, bias, scoring.banned),
                *(tokens[some], scoring.temperature, scoring.cap, facts[:, some], grads[:, some], states.dtype),
            )
            grad_states.append(in_logits @ narrow)
            if grad_weight is not None:
                grad_weight += matmul_to(torch.float32, in_logits.T, states[some])
            if grad_bias is not None:
                grad_bias += in_logits.sum(0, dtype=torch.float32)
            del in_logits
        return torch.cat(grad_states), grad_weight, grad_bias, None, None
