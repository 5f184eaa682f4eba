"""Decides the order in which the rows of files are rolled out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etude.errors import UserError
from etude.system.seeds import derive_seed
from etude.types import Group, RolloutBatch, Task


class MixedSource:
    """Draws from pools of tasks in proportion to their weights. Each pool wraps round in epochs of its own.

    What comes next depends only on how many tasks each pool has given, so that is the whole state.
    """

    def __init__(self, pools: Sequence[Sequence[Task]], weights: Sequence[float], seed: int, shuffle: bool) -> None:
        self._pools = pools
        self._weights = weights
        self._seed = seed
        self._shuffle = shuffle
        self._taken = [0] * len(pools)
        self._orders: dict[int, tuple[int, NDArray[np.intp]]] = {}

    def take(self, count: int) -> list[Task]:
        return [self._next() for _ in range(count)]

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        return RolloutBatch()

    def suspend_batch(self) -> Any:
        return None

    def resume_batch(self, suspended: Any, /) -> None:
        """Does nothing, since `observe` needs to know nothing of a batch."""

    def state_dict(self) -> dict[str, Any]:
        return {"taken": list(self._taken)}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        if len(state["taken"]) != len(self._pools):
            raise UserError("The run was saved with another mix of data.train_files. Restore it, or use a new run.dir.")
        self._taken = list(state["taken"])

    def _next(self) -> Task:
        # The pool furthest behind its share goes next, so that the mix holds in every batch, not just on average.
        pool = min(range(len(self._pools)), key=lambda index: (self._taken[index] + 0.5) / self._weights[index])
        row = self._choose(pool)
        self._taken[pool] += 1
        return self._pools[pool][row]

    def _choose(self, pool: int) -> int:
        return self._row_at(pool, self._taken[pool])

    def _row_at(self, pool: int, place: int) -> int:
        epoch, position = divmod(place, len(self._pools[pool]))
        return int(self._order(pool, epoch)[position]) if self._shuffle else position

    def _order(self, pool: int, epoch: int) -> NDArray[np.intp]:
        if pool not in self._orders or self._orders[pool][0] != epoch:
            # NumPy promises the same raw bits in every release, but not the same `permutation`.
            bits = np.random.PCG64(derive_seed(self._seed, "order", pool, epoch)).random_raw(len(self._pools[pool]))
            self._orders[pool] = (epoch, np.argsort(bits, kind="stable"))
        return self._orders[pool][1]
