"""Estimates how long a run has still to go."""

import math
from datetime import timedelta

from etude.types import Metrics


class Pace:
    def __init__(self, steps: int, eval_every: int) -> None:
        self._steps, self._eval_every = steps, eval_every
        self._step = 0
        self._seconds_an_evaluation = 0.0
        self._seconds_a_step: float | None = None

    def observe(self, line: Metrics) -> None:
        self._step = int(line["step"])
        self._seconds_an_evaluation = line.get("time/eval", self._seconds_an_evaluation)
        if (took := line.get("time/step")) is not None:
            usual = self._seconds_a_step
            self._seconds_a_step = took if usual is None else 0.7 * usual + 0.3 * took

    @property
    def left(self) -> timedelta | None:
        """The estimated time left, or None before the first step."""
        if self._seconds_a_step is None:
            return None
        steps = max(0, self._steps - self._step)
        evaluations = math.ceil(self._steps / self._eval_every) - self._step // self._eval_every if steps else 0
        return timedelta(seconds=round(self._seconds_a_step * steps + self._seconds_an_evaluation * evaluations))
