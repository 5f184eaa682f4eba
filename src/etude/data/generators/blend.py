"""Fills each batch with a mix of generated tasks and rows from files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from etude.data.generators.task_filter import TaskFilter
from etude.errors import RunError
from etude.types import Group, RolloutBatch, Task, TaskSource


class Blend:
    """Mixes two task sources. `made` may return fewer tasks than it is asked for, and observes every group."""

    def __init__(self, rows: TaskSource | None, made: TaskSource, share: float, task_filter: TaskFilter) -> None:
        self._rows, self._made, self._task_filter = rows, made, task_filter
        self._share = share if rows else 1.0
        self._taken = self._last_row_count = 0

    def take(self, count: int) -> list[Task]:
        before, after = (math.ceil(round(total * self._share, 9)) for total in (self._taken, self._taken + count))
        self._taken += count
        made = self._made.take(after - before)
        if self._rows:
            self._last_row_count = count - len(made)
            return self._rows.take(self._last_row_count) + made
        if not made:
            dropped = ", ".join(f"{n} {reason.replace('_', ' ')}" for reason, n in self._task_filter.dropped.items())
            raise RunError(
                f"There is nothing to train on: data.generator made no usable task (dropped: {dropped or 'none'}). "
                "Have it return some when it is given no groups, or add data.train_files."
            )
        return list(islice(cycle(made), count))

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        of_rows = self._rows.observe(groups[: self._last_row_count]).metrics if self._rows else {}
        batch = self._made.observe(groups)
        metrics = {"tasks/new": len(batch.new_tasks)} | self._task_filter.take_metrics()
        return replace(batch, metrics={**of_rows, **batch.metrics, **metrics})

    def suspend_batch(self) -> Any:
        dropped = dict(self._task_filter.dropped)
        self._task_filter.dropped.clear()
        return self._last_row_count, self._rows and self._rows.suspend_batch(), self._made.suspend_batch(), dropped

    def resume_batch(self, suspended: Any, /) -> None:
        self._last_row_count, rows, made, dropped = suspended
        self._task_filter.dropped.update(dropped)
        self._made.resume_batch(made)
        if self._rows:
            self._rows.resume_batch(rows)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "rows": self._rows and self._rows.state_dict(), "made": self._made.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
        self._made.load_state_dict(state["made"])
        if self._rows:
            self._rows.load_state_dict(state["rows"])
