"""Attention by torch's own function, on any device and with any window. It copies a prefix for each branch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from etude.model.attention.base import AttentionBackend, register_backend
from etude.model.attention.views import OneRun, PaddedRuns
from etude.model.packing import Tree


@register_backend
class PlainAttention(AttentionBackend):
    @staticmethod
    def supports(query: Tensor, windowed: bool) -> bool:
        return True

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        return plain_attention(query, key, value, self.trees, scale, window)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    """Attends over [batch, heads, length, head_dim] inputs. The queries are the last of the keys' positions."""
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
