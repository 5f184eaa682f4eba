"""Cuts the learning rate when a metric stops improving."""

import logging
import math
import random
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any

from torch.optim import Optimizer

from etude.config.optim import PlateauConfig
from etude.optim.schedules import Schedule
from etude.system.seeds import derive_seed

log = logging.getLogger("etude")


@dataclass
class _Record:
    evaluations: int = 0
    best: float | None = None
    bad: int = 0
    cooling: int = 0
    scale: float = 1.0
    """The product of the cuts so far."""


class PlateauSchedule(Schedule):
    """Works with any torch optimiser. `settings` are the fields of `optim.schedule` with `kind: plateau`.

    schedule = PlateauSchedule(optimizer, mode="min", patience=2)
    optimizer.step(); schedule.step()       # each training step
    schedule.observe(validation_loss)       # each evaluation
    """

    def __init__(self, optimizer: Optimizer, **settings: Any) -> None:
        self._config = PlateauConfig(**settings)
        if self._config.warmup_ratio:
            raise ValueError("A schedule that stands alone does not know the run's length. Give warmup_steps.")
        self._record, self._goal = _Record(), [self._config.metric, self._config.mode]
        self._told_of_missing_metric = False
        super().__init__(optimizer, self._config)

    def observe(self, metrics: Mapping[str, float] | float) -> None:
        """Takes the metric, or a mapping that holds it. One that is missing, or comes in warm-up, does not count."""
        config, record = self._config, self._record
        value = metrics.get(config.metric) if isinstance(metrics, Mapping) else metrics
        record.evaluations += 1
        if value is None and not self._told_of_missing_metric:
            self._told_of_missing_metric = True
            log.warning(f"The plateau schedule found no {config.metric}, and cuts nothing until there is one.")
        if value is not None and self.steps >= config.warmup_steps:
            self._judge(float(value))
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"record": asdict(self._record), "goal": self._goal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record = _Record(**state["record"])
        if state.get("goal", self._goal) != self._goal:  # another metric's best means nothing
            self.forget()
        super().load_state_dict(state)

    def forget(self) -> None:
        self._record.best, self._record.bad = None, 0

    def _judge(self, value: float) -> None:
        config, record = self._config, self._record
        if self._improves(value):
            record.best, record.bad = value, 0
        else:
            record.bad += 1
        if record.cooling:
            record.cooling, record.bad = record.cooling - 1, 0
        if record.bad > config.patience:
            record.cooling, record.bad = config.cooldown, 0
            before = self._quiet_rates()
            record.scale *= config.decay_rate
            if (after := self._quiet_rates()) != before:
                cuts = ", ".join(f"{old:.3g} to {new:.3g}" for old, new in zip(before, after, strict=True))
                log.warning(f"Step {self.steps}: {config.metric} has stopped improving. The rate is cut from {cuts}.")

    def _improves(self, value: float) -> bool:
        best = self._record.best
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        margin = abs(best) * self._config.threshold  # by size, or a flat negative metric would improve for ever
        return value > best + margin if self._config.mode == "max" else value < best - margin

    def _quiet_rates(self) -> list[float]:
        return [self._quiet_rate(group.get("initial_lr", group["lr"])) for group in self._optimizer.param_groups]

    def _quiet_rate(self, base: float) -> float:
        return max(base * self._record.scale, min(self._config.lr_min, base))

    def _rate(self, base: float) -> float:
        return max(self._quiet_rate(base) * (1 + self._noise()), min(self._config.lr_min, base))

    def _noise(self) -> float:
        config = self._config
        start, end = config.noise_range if isinstance(config.noise_range, tuple) else (config.noise_range, math.inf)
        if start is None or not start <= self.steps < end:
            return 0.0
        uniform = random.Random(derive_seed(config.noise_seed, self._record.evaluations)).uniform(-1, 1)
        if config.noise_type == "uniform":
            return uniform * config.noise_pct
        if config.noise_std == 0:
            return 0.0
        normal = NormalDist(0, config.noise_std)  # its inverse needs one draw, where rejection might never end
        return normal.inv_cdf(0.5 + uniform * (normal.cdf(config.noise_pct) - 0.5))
