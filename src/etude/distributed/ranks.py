"""The interface through which Etude talks to a run's other processes. With one process, each call just does the work.

Every rank must make the same calls in the same order. Each call ends alike on all ranks, with the same result or the
same error, so that they go on to take the same branches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_around_work: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar("around_work", default=nullcontext)


class Ranks:
    rank, size = 0, 1
    on_this_machine = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and returns all the ranks' results."""
        return [self._run(work)]

    def each(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, and returns this rank's result. If it fails on one rank, all ranks raise."""
        kept: list[T] = []
        self.gather(lambda: kept.append(work()))
        return kept[0]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only, and returns its result on every rank."""
        return self._run(work)

    @contextmanager
    def wrapping_work(self, context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Runs all the `work` of the enclosed calls inside a new `context()`.

        Only there may one rank raise an error by itself, since the call then raises it on all.
        """
        token = _around_work.set(context)
        try:
            yield
        finally:
            _around_work.reset(token)

    def sum(self, tensors: Sequence[Any]) -> None:
        """Sums each tensor across the ranks, in place."""

    def detecting_lost_ranks(self) -> AbstractContextManager[None]:
        """Returns a context that raises `RankLost` when a collective call fails because a peer is gone."""
        return nullcontext()

    def own_share(self, costs: Sequence[int]) -> list[int]:
        """Returns the indices of the items that this rank works on, given every item's cost."""
        return balanced(costs, self.size)[self.rank]

    def joined(self, costs: Sequence[int], work: Callable[[], Sequence[T]]) -> list[T]:
        """Returns a result for every item, in order, gathered from all ranks.

        `work` returns the results for the items of `own_share(costs)`.
        """
        shares = zip(balanced(costs, self.size), self.gather(work), strict=True)
        results = {index: one for share, rank_results in shares for index, one in zip(share, rank_results, strict=True)}
        return [results[index] for index in range(len(costs))]

    def _run(self, work: Callable[[], T]) -> T:
        with _around_work.get()():
            return work()


ALONE = Ranks()


def balanced(costs: Sequence[int], count: int) -> list[list[int]]:
    """Splits the indices of `costs` into `count` shares of similar total cost.

    The costliest item is placed first, and each item goes to the share that is lightest so far.
    """
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += costs[index]
    return list(map(sorted, shares))
