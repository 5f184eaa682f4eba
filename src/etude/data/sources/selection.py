"""Spends rollouts on the rows whose groups are likely to teach something."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from etude.config.data import DataConfig
from etude.data.sources.mixing import MixedSource
from etude.system.seeds import derive_seed
from etude.types import Group, RolloutBatch, Task

_UNSEEN, _ALWAYS = 255, 254  # a row's solve rate is kept in one byte
_WEIGHT_OF_LATEST = 0.8  # the model changes between one visit and the next


class SelectingSource(MixedSource):
    """Visits rows in the usual order, and picks each with the probability that its group's rewards will differ."""

    def __init__(
        self, pools: Sequence[Sequence[Task]], weights: Sequence[float], seed: int, config: DataConfig, group_size: int
    ) -> None:
        super().__init__(pools, weights, seed, config.shuffle)
        self._config, self._group_size = config, group_size
        self._rates = [np.full(len(pool), _UNSEEN, np.uint8) for pool in pools]
        self._walked = [0] * len(pools)
        self._batch: list[tuple[int, int]] = []
        """This lists the pool and row of each task in the current batch."""
        self._walked_for_batch = 0

    def take(self, count: int) -> list[Task]:
        self._batch, before = [], sum(self._walked)
        tasks = super().take(count)
        self._walked_for_batch = sum(self._walked) - before
        return tasks

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        if not self._batch:
            return RolloutBatch()
        for (pool, row), group in zip(self._batch, groups, strict=True):
            if (rate := group.solve_rate(self._config.solved_at)) is None:
                continue
            if group.informative:  # with partial credit, rewards can differ even if no reply solves the task
                rate = min(max(rate, 1 / self._group_size), 1 - 1 / self._group_size)
            if (known := int(self._rates[pool][row])) != _UNSEEN:
                rate += (1 - _WEIGHT_OF_LATEST) * (known / _ALWAYS - rate)
            self._rates[pool][row] = round(rate * _ALWAYS)
        return RolloutBatch(metrics={"tasks/rows_skipped": 1 - len(groups) / self._walked_for_batch})

    def suspend_batch(self) -> Any:
        return self._batch, self._walked_for_batch

    def resume_batch(self, suspended: Any, /) -> None:
        """Makes the batch current. One that was taken before selection was turned on changes no solve rate."""
        self._batch, self._walked_for_batch = suspended or ([], 0)

    def state_dict(self) -> dict[str, Any]:
        rates = [base64.b64encode(source_rates.tobytes()).decode() for source_rates in self._rates]
        return super().state_dict() | {"walked": list(self._walked), "solve_rates": rates}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """Restores the state, which may come from a run that began without selection."""
        super().load_state_dict(state)
        self._walked = list(state.get("walked", state["taken"]))
        for source_rates, saved in zip(self._rates, state.get("solve_rates", ()), strict=False):
            source_rates[:] = np.frombuffer(base64.b64decode(saved), np.uint8)

    def _choose(self, pool: int) -> int:
        while True:
            row = self._row_at(pool, self._walked[pool])
            self._walked[pool] += 1
            draw = derive_seed(self._seed, "selection", pool, self._walked[pool]) % 2**32 / 2**32
            if draw < max(self._config.explore, self._chance_to_teach(int(self._rates[pool][row]))):
                self._batch.append((pool, row))
                return row

    def _chance_to_teach(self, known: int) -> float:
        rate = known / _ALWAYS
        return 1.0 if known == _UNSEEN else 1 - rate**self._group_size - (1 - rate) ** self._group_size
