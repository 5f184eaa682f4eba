"""Reasons to end before the last step: a signal, a file in the run folder, or a metric that stopped improving."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from etude.config.tree import RunConfig
from etude.types import Metrics

log = logging.getLogger("etude")


class StopRequest:
    """Is true once a signal or the STOP file has asked the run to stop."""

    def __init__(self, file: Path, silent: bool = False) -> None:
        self._file, self._silent = file, silent
        self.signal: int | None = None

    def __bool__(self) -> bool:
        return self.signal is not None or self._file.exists()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns SIGINT and SIGTERM into a stop request. This works only in the main thread."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            self._file.unlink(missing_ok=True)

    def _hear(self, number: int, frame: object) -> None:
        if self.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        with suppress(OSError):  # unbuffered, since the signal may have cut into another write
            if not self._silent:
                os.write(2, b"\nFinishing this step, then saving. Press Ctrl-C to quit at once.\n")


class EarlyStopping:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._best: float | None = None
        self._evaluations_since = 0
        self._told_of_missing_metric = False

    @property
    def due(self) -> bool:
        patience = self._config.early_stop_patience
        return patience is not None and self._evaluations_since >= patience

    def observe(self, metrics: Metrics) -> None:
        config, value = self._config, metrics.get(self._config.best_metric)
        if value is None:
            if config.early_stop_patience and not self._told_of_missing_metric:
                self._told_of_missing_metric = True
                log.warning(f"run.best_metric: there is no {config.best_metric}. The metrics: {', '.join(metrics)}.")
        elif self._best is None or (value > self._best if config.best_mode == "max" else value < self._best):
            self._best, self._evaluations_since = value, 0
        else:
            self._evaluations_since += 1

    def state_dict(self) -> dict[str, Any]:
        goal = [self._config.best_metric, self._config.best_mode]
        return {"goal": goal, "best": self._best, "evaluations_since": self._evaluations_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["goal"] == self.state_dict()["goal"]:  # the best value of another metric does not apply
            self._best, self._evaluations_since = state["best"], state["evaluations_since"]
