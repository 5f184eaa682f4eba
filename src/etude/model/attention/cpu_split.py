"""Attention on a CPU in parts that are joined by their log-sum-exps, with no mask and no copy of a prefix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from etude.kernels.inputs import AttentionSpec
from etude.model.attention.base import AttentionBackend, register_backend
from etude.model.attention.cpu_gradient import attention_gradient, with_offset, with_ones
from etude.model.attention.views import OneRun, PaddedRuns
from etude.model.backend import matmul_dtype
from etude.model.decoder import soft_cap

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class _Part:
    queries: OneRun | PaddedRuns
    keys: OneRun | PaddedRuns
    causal: bool


@register_backend
class SplitAttention(AttentionBackend):
    priority = 1

    @staticmethod
    def supports(query: Tensor, usual: bool) -> bool:
        return query.device.type == "cpu" and usual

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        output: Tensor = _SplitAttention.apply(query, key, value, self._parts, spec.scale)  # type: ignore[no-untyped-call]
        return output

    @cached_property
    def _parts(self) -> list[_Part]:
        """Lists the causal parts, which cover every row once, and then each tree's branches against its prefix."""
        parts = [_Part(prefix, prefix, causal=True) for prefix in (OneRun(tree.prefix) for tree in self.trees)]
        branches = sorted((branch for tree in self.trees for branch in tree.branches), key=len, reverse=True)
        while branches:
            alike = [branch for branch in branches if 2 * len(branch) >= len(branches[0])]  # bounds the padding
            rows = PaddedRuns(alike, torch.device("cpu"))
            parts.append(_Part(rows, rows, causal=True))
            branches = branches[len(alike) :]
        for tree in self.trees:
            if tree.branches:
                parts.append(
                    _Part(OneRun(range(tree.prefix.stop, tree.branches[-1].stop)), OneRun(tree.prefix), causal=False)
                )
        return parts


def join(output: Tensor, logsumexp: Tensor, other_output: Tensor, other_logsumexp: Tensor) -> Tensor:
    """Returns the attention over two sets of keys, given the attention over each."""
    return torch.lerp(output, other_output, torch.sigmoid(other_logsumexp - logsumexp)[..., None].to(output.dtype))


class _SplitAttention(torch.autograd.Function):
    """Attends part by part, and joins the parts by their log-sum-exps.

    Given the joined output and log-sum-exp, each part's backward pass yields its exact share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: list[_Part], scale: float) -> Tensor:
        q, k, v = query.float(), key.float(), value.float()
        output, logsumexp = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        for part in parts:
            batch = _flash(part.queries.take(q), part.keys.take(k), part.keys.take(v), 0.0, part.causal, scale=scale)
            rows, (new, new_logsumexp) = part.queries.rows, map(part.queries.flatten, batch)
            if not part.causal:
                new = join(output[rows], logsumexp[rows], new, new_logsumexp)
                new_logsumexp = torch.logaddexp(logsumexp[rows], new_logsumexp)
            output[rows], logsumexp[rows] = new, new_logsumexp
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.parts, ctx.scale = parts, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        dtype = matmul_dtype(query.device, query.dtype)
        q, k, v = with_offset(query, logsumexp / ctx.scale, dtype), with_ones(key, dtype), with_ones(value, dtype)
        g = with_offset(grad, (grad.float() * output).sum(-1), dtype)
        totals = [torch.zeros(tensor.shape) for tensor in (query, key, value)]
        for part in ctx.parts:
            queries, keys = part.queries, part.keys
            shares = attention_gradient(
                queries.take(q), keys.take(k), keys.take(v), queries.take(g), ctx.scale, part.causal
            )
            for total, share, side in zip(totals, shares, (queries, keys, keys), strict=True):
                total[side.rows] += side.flatten(share)
        return *(total.to(grad.dtype) for total in totals), None, None


def attention_part(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output and log-sum-exp for `join`, from [batch, heads, length, head_dim] inputs. No gradient."""
    if query.device.type != "cpu" or cap:
        return plain_attention_part(query, key, value, bias, scale, cap)
    output, logsumexp = _flash(query, key, value, attn_mask=bias, scale=scale)
    return output, logsumexp


def plain_attention_part(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    scores = soft_cap((query @ key.mT).float() * scale, cap) + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
