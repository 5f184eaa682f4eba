"""Learning-rate schedules. Each sets a torch optimiser's rates, in proportion to each parameter group's own."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from etude.config.optim import DecayConfig, WarmupConfig
from etude.optim.steering import RateSteering

log = logging.getLogger("etude")


class Schedule:
    """Warms up, and then keeps a constant rate. The optimiser always holds the rate for its next step."""

    def __init__(self, optimizer: Optimizer, warmup: WarmupConfig) -> None:
        self._optimizer, self._warmup = optimizer, warmup
        self.steps = 0
        self.steering: RateSteering | None = None
        """If set, this chooses the first parameter group's base rate."""
        self._apply()

    def step(self, metrics: Mapping[str, float] | None = None) -> None:
        """Call after each training step. Only a steered rate needs the step's metrics."""
        if self.steering and metrics:
            self.steering.observe(metrics, self._optimizer.param_groups[0]["lr"])
        self.steps += 1
        self._apply()

    def observe(self, metrics: Mapping[str, float] | float) -> None:
        """Call after each scheduled evaluation."""

    def forget(self) -> None:
        """Forgets the values observed so far, because later ones are on another scale."""

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps} | ({"steering": self.steering.state_dict()} if self.steering else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        if self.steering and "steering" in state:
            self.steering.load_state_dict(state["steering"])
        self._apply()

    def _rate(self, base: float) -> float:
        return base

    def _apply(self) -> None:
        start, length = self._warmup.warmup_lr_init, self._warmup.warmup_steps
        if self.steering:
            self._optimizer.param_groups[0]["initial_lr"] = self.steering.rate
        for group in self._optimizer.param_groups:
            base = group.setdefault("initial_lr", group["lr"])
            group["lr"] = start + (base - start) * self.steps / length if self.steps < length else self._rate(base)


class DecaySchedule(Schedule):
    """Warms up, and then lowers the rate to `lr_min` along a line or half a cosine."""

    def __init__(self, optimizer: Optimizer, config: DecayConfig, horizon: int) -> None:
        self._config, self._horizon = config, horizon
        super().__init__(optimizer, config)

    def _rate(self, base: float) -> float:
        warmup, floor = self._config.warmup_steps, min(self._config.lr_min, base)
        done = min(1.0, (self.steps - warmup) / max(1, self._horizon - warmup))
        left = 1 - done if self._config.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
        return floor + (base - floor) * left
