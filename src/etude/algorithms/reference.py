"""What the policy is kept near: the frozen base with a shadow of the trainable tensors, and the penalty's strength."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from etude.config.algorithm import GrpoConfig
from etude.model.base import move_towards
from etude.model.policy import Policy

_MAX_ERROR = 0.2


class Reference:
    """Made from the starting policy, before a checkpoint is loaded into it."""

    def __init__(self, policy: Policy, config: GrpoConfig) -> None:
        self._live = policy.trainable()
        self._shadow = {name: parameter.detach().clone() for name, parameter in self._live.items()}
        self._config = config
        self._moved = False
        self._adaptation = 1.0

    @property
    def coefficient(self) -> float:
        return self._config.kl_coef * (self._adaptation if self._config.kl_target else 1.0)

    @contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def end_step(self, step: int, kl: float | None) -> None:
        config = self._config
        if config.kl_target and kl is not None:
            error = max(-_MAX_ERROR, min(_MAX_ERROR, kl / config.kl_target - 1))
            self._adaptation *= 1 + error / config.kl_horizon
        if config.reference.decay < 1 and step % config.reference.every == 0:
            move_towards(self._shadow, self._live, config.reference.decay)
            self._moved = True

    def state_dict(self) -> dict[str, Any]:
        """A shadow that never moved is the starting policy, which the config rebuilds: it need not fill the disk."""
        return {"shadow": self._shadow if self._moved else None, "adaptation": self._adaptation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adaptation, self._moved = state["adaptation"], state["shadow"] is not None
        if self._moved:
            move_towards(self._shadow, state["shadow"], decay=0)

    def _swap(self) -> None:
        for name, parameter in self._live.items():
            parameter.data, self._shadow[name] = self._shadow[name], parameter.data
