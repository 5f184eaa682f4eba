"""Runs recurrent layers over a pack: each prefix once, and then each branch from its prefix's last state.

So no state passes from one sequence to the next, and the branches' gradients flow back into their prefix.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from etude.model.packing import Tree
from etude.model.recurrent.base import Segments, StatefulOp


class TreeRecurrence:
    def __init__(self, trees: Sequence[Tree], device: torch.device) -> None:
        self._trees, self._device = trees, device

    def __call__(self, op: StatefulOp, *inputs: Tensor) -> Tensor:
        sizes, prefixes, branches = self._layout
        parts = [one.split(sizes) for one in inputs]
        fresh = torch.zeros(len(self._trees), *op.shape, device=self._device)
        first, states = op.scan(prefixes, fresh, *(torch.cat(part[0::2]) for part in parts))
        if not len(branches.lengths):
            return first
        rest, _ = op.scan(branches, states, *(torch.cat(part[1::2]) for part in parts))
        pairs = zip(first.split(sizes[0::2]), rest.split(sizes[1::2]), strict=True)
        return torch.cat([rows for pair in pairs for rows in pair])

    @cached_property
    def _layout(self) -> tuple[list[int], Segments, Segments]:
        """Gives the rows of each prefix and of its branches in turn, and the two kinds of run."""
        trees, device = self._trees, self._device
        parents = [index for index, tree in enumerate(trees) for _ in tree.branches]
        return (
            [size for tree in trees for size in (len(tree.prefix), sum(map(len, tree.branches)))],
            Segments([len(tree.prefix) for tree in trees], device),
            Segments([len(branch) for tree in trees for branch in tree.branches], device, parents),
        )
