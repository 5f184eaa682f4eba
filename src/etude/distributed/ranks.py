"""What the rest of Etude knows of other processes. With one process, each of these just does the work.

Every rank must make the same calls in the same order. Each call ends alike on all of them, with the same result or
the same error, so that they go on to take the same branches.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class Ranks:
    rank, size = 0, 1
    on_this_machine = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Each rank does its own `work`, and gets every rank's result."""
        return [work()]

    def each(self, work: Callable[[], T]) -> T:
        """Each rank does its own `work` and keeps the result. If one fails, all do."""
        kept: list[T] = []
        self.gather(lambda: kept.append(work()))
        return kept[0]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Only the first rank does it, and all get the result."""
        return work()

    def sum(self, tensors: Sequence[Any]) -> None:
        """In place."""

    def noticing_loss(self) -> AbstractContextManager[None]:
        """Turns the error of a collective whose peer is gone into `RankLost`."""
        return nullcontext()

    def own_share(self, costs: Sequence[int]) -> list[int]:
        return balanced(costs, self.size)[self.rank]

    def joined(self, costs: Sequence[int], work: Callable[[], Sequence[T]]) -> list[T]:
        """`work` gives a result for each item of this rank's share. Returns one for every item, in order."""
        shares = zip(balanced(costs, self.size), self.gather(work), strict=True)
        results = {index: one for share, own in shares for index, one in zip(share, own, strict=True)}
        return [results[index] for index in range(len(costs))]


ALONE = Ranks()


def balanced(costs: Sequence[int], count: int) -> list[list[int]]:
    """Indices in `count` shares. The dearest item goes first, each to the share that is then lightest."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += costs[index]
    return list(map(sorted, shares))
