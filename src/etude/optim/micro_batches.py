"""Cuts a batch into passes that fit in memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias, TypeVar

from etude.types import Trajectory

T = TypeVar("T")

Batch: TypeAlias = Sequence[Sequence[Trajectory]]


@dataclass(frozen=True)
class MicroBatch:
    groups: list[list[Trajectory]]
    actions: list[slice]
    """Where the micro-batch's actions lie among the whole batch's. With one process, that is a single stretch."""


def count_actions(group: Sequence[Trajectory]) -> int:
    return sum(len(trajectory.actions) for trajectory in group)


def lying_in(part: slice, lengths: Sequence[int]) -> slice:
    """Returns which runs of actions, of these lengths and laid end to end, make up `part`."""
    ends = list(accumulate(lengths))
    return slice(bisect_right(ends, part.start), bisect_right(ends, part.stop))


def micro_batches(
    batch: Batch,
    cost: Callable[[Batch], int],
    budget: int,
    whole_groups: bool = False,
    only: Sequence[int] | None = None,
) -> Iterator[MicroBatch]:
    """Packs all groups, or `only` some. A group is split, repeating its prompt, only if it is too large alone."""
    starts = list(accumulate(map(count_actions, batch), initial=0))
    pieces: list[tuple[list[Trajectory], slice]] = []
    for index in range(len(batch)) if only is None else only:
        group, start = batch[index], starts[index]
        fits = whole_groups or cost([group]) <= budget
        for piece in [list(group)] if fits else _fill(group, lambda part: cost([part]) <= budget):
            pieces.append((piece, slice(start, start := start + count_actions(piece))))
    for filled in _fill(pieces, lambda part: cost([piece for piece, _ in part]) <= budget):
        stretches: list[slice] = []
        for _, stretch in filled:
            follows = stretches and stretches[-1].stop == stretch.start
            stretches.append(slice(stretches.pop().start, stretch.stop) if follows else stretch)
        yield MicroBatch([piece for piece, _ in filled], stretches)


def _fill(items: Sequence[T], fits: Callable[[list[T]], bool]) -> list[list[T]]:
    parts: list[list[T]] = []
    for item in items:
        if parts and fits([*parts[-1], item]):
            parts[-1].append(item)
        else:
            parts.append([item])
    return parts
