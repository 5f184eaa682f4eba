"""Lays groups out as one run of tokens, in which each group's shared start stands once.

Two trajectories, `a b c | x y z` and `a b c | u v`, with actions after the bar, become

    row        0 1 2   3 4   5
    token      a b c   x y   u        a last token predicts nothing, so it is no input
    position   0 1 2   3 4   3
               prefix    branches

Rows 2 3 4 predict x y z, and rows 2 5 predict u v.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix

import torch
from torch import Tensor

from etude.kernels.inputs import upload
from etude.model.inputs import Span
from etude.types import Trajectory


@dataclass(frozen=True)
class Tree:
    """The rows of one group in a pack. A branch sees the prefix and itself, and the branches follow with no gaps."""

    prefix: range
    branches: tuple[range, ...] = ()


@dataclass(frozen=True)
class Pack:
    spans: tuple[Span, ...]
    """The tokens of the pack's rows, with a span for each prefix and each branch."""
    trees: tuple[Tree, ...]
    predictors: Tensor
    """For each action, in order, the row that predicts it."""
    actions: Tensor
    """The actions' token ids."""
    users: tuple[Sequence[Trajectory], ...]
    """For each span, the trajectories that it is a part of."""


def split_prefix(group: Sequence[Trajectory]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """Returns the input tokens that all the trajectories start with, and the rest of each."""
    inputs = [trajectory.tokens[: trajectory.actions[-1]] for trajectory in group]
    prefix = tuple(commonprefix(inputs))  # noqa: RUF071 - it compares any sequences item by item
    return prefix, [tokens[len(prefix) :] for tokens in inputs]


def _seeing_alike(group: Sequence[Trajectory]) -> list[list[Trajectory]]:
    """Splits a group by its images. Different images have the same placeholder tokens, and must not share rows."""
    return [list(alike) for _, alike in groupby(group, key=lambda trajectory: trajectory.images)]


def packed_length(group: Sequence[Trajectory]) -> int:
    return sum(len(prefix) + sum(map(len, set(rests))) for prefix, rests in map(split_prefix, _seeing_alike(group)))


def pack(groups: Sequence[Sequence[Trajectory]], device: torch.device) -> Pack:
    spans: list[Span] = []
    users: list[Sequence[Trajectory]] = []
    ends = [0]
    trees: list[Tree] = []
    predictors: list[int] = []

    def append(span: Span, trajectories: Sequence[Trajectory]) -> range:
        if length := len(span.tokens) - span.start:
            spans.append(span)
            users.append(trajectories)
        ends.append(ends[-1] + length)
        return range(*ends[-2:])

    for group in (alike for whole in groups for alike in _seeing_alike(whole)):
        (prefix, rests), images = split_prefix(group), group[0].images
        prefix_rows = append(Span(prefix, images), group)
        # Equal replies share rows.
        equal: dict[tuple[int, ...], list[Trajectory]] = {}
        for trajectory, rest in zip(group, rests, strict=True):
            equal.setdefault(rest, []).append(trajectory)
        branches = {rest: append(Span(prefix + rest, images, len(prefix)), same) for rest, same in equal.items()}
        for trajectory, rest in zip(group, rests, strict=True):
            rows = [*prefix_rows, *branches[rest]]
            predictors += [rows[action - 1] for action in trajectory.actions]
        if prefix:
            trees.append(Tree(prefix_rows, tuple(rows for rows in branches.values() if rows)))
        else:
            trees += [Tree(rows) for rows in branches.values()]

    actions = [trajectory.tokens[action] for group in groups for trajectory in group for action in trajectory.actions]
    return Pack(
        spans=tuple(spans),
        trees=tuple(trees),
        predictors=upload(predictors, device),
        actions=upload(actions, device),
        users=tuple(users),
    )
