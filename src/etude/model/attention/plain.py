"""Attention by torch's own function, on any device and for any layer. It copies a prefix for each branch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.inputs import AttentionSpec
from etude.kernels.plain import attention_by_scores
from etude.model.attention.base import AttentionBackend, register_backend
from etude.model.attention.views import OneRun, PaddedRuns
from etude.model.packing import Tree
from etude.model.recompute import Recompute

_QUERIES_AT_ONCE = 512


@register_backend
class PlainAttention(AttentionBackend):
    @staticmethod
    def supports(query: Tensor, usual: bool) -> bool:
        return True

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        return plain_attention(query, key, value, self.trees, spec, sinks)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    """Attends over [batch, heads, length, head_dim] inputs. The queries are the last of the keys' positions."""
    by_scores = spec.cap is not None or sinks is not None
    if q.shape[2] == k.shape[2] <= spec.window and not by_scores:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=spec.scale, enable_gqa=True)
    if q.shape[2] > _QUERIES_AT_ONCE:  # the mask and the scores grow with the square of the length
        attend, blocks = Recompute(layers=True)(partial(_masked_attention, spec=spec, sinks=sinks)), []
        for index, block in enumerate(q.split(_QUERIES_AT_ONCE, dim=2)):
            first = k.shape[2] - q.shape[2] + index * _QUERIES_AT_ONCE
            seen = slice(max(0, first - spec.window + 1), first + block.shape[2])
            blocks.append(attend(block, k[:, :, seen], v[:, :, seen]))
        return torch.cat(blocks, dim=2)
    # The backward pass computes the scores again, or every layer would hold them all.
    return Recompute(layers=by_scores)(_masked_attention)(q, k, v, spec, sinks)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    positions = torch.arange(k.shape[2], device=q.device)
    distance = positions[-q.shape[2] :, None] - positions
    mask = (distance >= 0) & (distance < spec.window)
    # With a mask and shared key heads, CUDA would take a kernel that keeps every score.
    k, v = (states.repeat_interleave(spec.group_size, dim=1) for states in (k, v))
    if spec.cap is not None or sinks is not None:
        return attention_by_scores(q, k, v, mask, spec, sinks)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, trees: Sequence[Tree], spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    attend = partial(causal_attention, spec=spec, sinks=sinks)
    outputs = []
    for tree in trees:
        prefix = OneRun(tree.prefix)
        outputs.append(prefix.flatten(attend(prefix.take(query), prefix.take(key), prefix.take(value))))
        if tree.branches:
            branches = PaddedRuns(tree.branches, query.device)
            seen = (
                torch.cat([prefix.take(packed).expand(len(tree.branches), -1, -1, -1), branches.take(packed)], dim=2)
                for packed in (key, value)
            )
            outputs.append(branches.flatten(attend(branches.take(query), *seen)))
    return torch.cat(outputs)
