"""Attention over a pack: a prefix is causal, and a branch sees its prefix and its own past.

Queries are [rows, heads, width], and keys and values [rows, key heads, width]. `plain_attention` works on any
device. On the CPU, `_SplitAttention` gives the same result without a mask or a copy of the prefix for each branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.cpu.attention import PackAttention, Runs
from etude.kernels.cpu.products import own_products
from etude.model.attention.cpu_gradient import attention_gradient, with_offset, with_ones
from etude.model.backend import matmul_dtype
from etude.model.packing import Tree

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class TreeAttention:
    """Made once for a pack, and called by each layer."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._trees = trees
        self._runs: Runs | None = None
        self._longest = max(len(tree.prefix) + max(map(len, tree.branches), default=0) for tree in trees)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if query.device.type != "cpu" or (window is not None and window < self._longest):
            return plain_attention(query, key, value, self._trees, scale, window)
        output: Tensor
        if query.shape[2] % 2 == 0 and (kernels := own_products(query)):
            self._runs = self._runs or Runs([(tree.prefix, tree.branches) for tree in self._trees], kernels.panel)
            output = PackAttention.apply(kernels, self._runs, scale, query, key, value)  # type: ignore[no-untyped-call]
        else:
            output = _SplitAttention.apply(query, key, value, self._parts, scale)  # type: ignore[no-untyped-call]
        return output

    @cached_property
    def _parts(self) -> list["_Part"]:
        """The causal parts come first, and cover every row once."""
        parts = [_Part(prefix, prefix, causal=True) for prefix in (_Run(tree.prefix) for tree in self._trees)]
        branches = sorted((branch for tree in self._trees for branch in tree.branches), key=len, reverse=True)
        while branches:
            alike = [branch for branch in branches if 2 * len(branch) >= len(branches[0])]  # bounds the padding
            rows = _Padded(alike, torch.device("cpu"))
            parts.append(_Part(rows, rows, causal=True))
            branches = branches[len(alike) :]
        for tree in self._trees:
            if tree.branches:
                parts.append(
                    _Part(_Run(range(tree.prefix.stop, tree.branches[-1].stop)), _Run(tree.prefix), causal=False)
                )
        return parts


class _Run:
    """One run of rows, seen as a batch of one: [1, heads, length, ...]."""

    def __init__(self, rows: range) -> None:
        self.rows = slice(rows.start, rows.stop)

    def take(self, packed: Tensor) -> Tensor:
        return packed[None, self.rows].transpose(1, 2)

    def flatten(self, batch: Tensor) -> Tensor:
        return batch[0].transpose(0, 1)


class _Padded:
    """Several runs of rows, padded with zeros on the right: [runs, heads, longest, ...]."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.shape = (len(runs), max(map(len, runs)))
        places = [index * self.shape[1] + offset for index, run in enumerate(runs) for offset in range(len(run))]
        self.rows = torch.tensor([row for run in runs for row in run], device=device)
        self._places = torch.tensor(places, device=device)

    def take(self, packed: Tensor) -> Tensor:
        batch = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[1:])
        batch.index_copy_(0, self._places, packed.index_select(0, self.rows))
        return torch.unflatten(batch, 0, self.shape).transpose(1, 2)

    def flatten(self, batch: Tensor) -> Tensor:
        return batch.transpose(1, 2).flatten(0, 1).index_select(0, self._places)


@dataclass(frozen=True)
class _Part:
    queries: _Run | _Padded
    keys: _Run | _Padded
    causal: bool


def join(output: Tensor, logsumexp: Tensor, other_output: Tensor, other_logsumexp: Tensor) -> Tensor:
    """Attention over two sets of keys, from attention over each."""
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


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    """For [batch, heads, length, width] inputs. The queries are the last of the keys' positions."""
    mask = None
    if q.shape[2] < k.shape[2] or (window is not None and window < k.shape[2]):
        positions = torch.arange(k.shape[2], device=q.device)
        distance = positions[-q.shape[2] :, None] - positions
        mask = (distance >= 0) & (distance < (window or k.shape[2]))
        # With a mask and shared key heads, CUDA would take a kernel that keeps every score.
        k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], dim=1) for states in (k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=mask is None
    )


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, trees: Sequence[Tree], scale: float, window: int | None
) -> Tensor:
    attend = partial(causal_attention, scale=scale, window=window)
    outputs = []
    for tree in trees:
        prefix = _Run(tree.prefix)
        outputs.append(prefix.flatten(attend(prefix.take(query), prefix.take(key), prefix.take(value))))
        if tree.branches:
            branches = _Padded(tree.branches, query.device)
            seen = (
                torch.cat([prefix.take(packed).expand(len(tree.branches), -1, -1, -1), branches.take(packed)], dim=2)
                for packed in (key, value)
            )
            outputs.append(branches.flatten(attend(branches.take(query), *seen)))
    return torch.cat(outputs)


def attention_part(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp for [batch, heads, length, width] inputs, for `join`. No gradient."""
    if query.device.type != "cpu":
        return plain_attention_part(query, key, value, bias, scale)
    output, logsumexp = _flash(query, key, value, attn_mask=bias, scale=scale)
    return output, logsumexp


def plain_attention_part(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    scores = (query @ key.mT).float() * scale + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
