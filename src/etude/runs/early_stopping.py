"""Ends a run when its best metric has stopped improving."""

from typing import Any

from etude.config.tree import RunConfig
from etude.types import Metrics


class EarlyStopping:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._best: float | None = None
        self._evaluations_since = 0

    @property
    def due(self) -> bool:
        patience = self._config.early_stop_patience
        return patience is not None and self._evaluations_since >= patience

    def observe(self, metrics: Metrics) -> None:
        config = self._config
        if (value := metrics.get(config.best_metric)) is None:
            return
        if self._best is None or (value > self._best if config.best_mode == "max" else value < self._best):
            self._best, self._evaluations_since = value, 0
        else:
            self._evaluations_since += 1

    def forget(self) -> None:
        """Forgets the best value, so that later values are compared only with each other."""
        self._best, self._evaluations_since = None, 0

    def state_dict(self) -> dict[str, Any]:
        goal = [self._config.best_metric, self._config.best_mode]
        return {"goal": goal, "best": self._best, "evaluations_since": self._evaluations_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["goal"] == self.state_dict()["goal"]:  # the best value of another metric does not apply
            self._best, self._evaluations_since = state["best"], state["evaluations_since"]
