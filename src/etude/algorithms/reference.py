"""The reference policy, which is the frozen weights with a copy of the trainable ones, and the KL penalty."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from etude.config.algorithm import OnlineConfig, ReferenceConfig
from etude.distributed.shards import is_sharded, local
from etude.model.base import move_towards
from etude.model.policy import Policy
from etude.objectives.kl import KL_ESTIMATORS

_MAX_ERROR = 0.2


class Reference:
    """Holds the reference weights. It must be made from the starting policy, before a checkpoint is loaded."""

    def __init__(self, policy: Policy, config: ReferenceConfig) -> None:
        self._live = policy.trainable()
        self._ref_weights = {name: parameter.detach().clone() for name, parameter in self._live.items()}
        self._moves = config
        self._moved = False

    @property
    def is_fixed(self) -> bool:
        return self._moves.decay == 1

    @contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def end_step(self, step: int) -> None:
        if not self.is_fixed and step % self._moves.every == 0:
            move_towards(self._ref_weights, self._live, self._moves.decay)
            self._moved = True

    def state_dict(self) -> dict[str, Any]:
        """Saves the reference weights only if they have moved. Until then the config rebuilds them."""
        return {"shadow": self._ref_weights if self._moved else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moved = state["shadow"] is not None
        if self._moved:
            move_towards(self._ref_weights, state["shadow"], decay=0)

    def _swap(self) -> None:
        for name, parameter in self._live.items():
            if is_sharded(parameter):  # FSDP holds on to its memory
                self._ref_weights[name], ref_weight = parameter.detach().clone(), self._ref_weights[name]
                local(parameter).copy_(local(ref_weight))
            else:
                parameter.data, self._ref_weights[name] = self._ref_weights[name], parameter.data


class KlPenalty(Reference):
    def __init__(self, policy: Policy, config: OnlineConfig) -> None:
        super().__init__(policy, config.reference)
        self._config = config
        self._adaptation = 1.0
        self.in_reward = config.resolved.kl_in == "reward"
        self.estimate = KL_ESTIMATORS[config.kl_estimator or ("k1" if self.in_reward else "k3")]

    @property
    def coefficient(self) -> float:
        return self._config.kl_coef * (self._adaptation if self._config.kl_target else 1.0)

    def adapt(self, kl: float) -> None:
        if self._config.kl_target:
            error = max(-_MAX_ERROR, min(_MAX_ERROR, kl / self._config.kl_target - 1))
            self._adaptation *= 1 + error / self._config.kl_horizon

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"adaptation": self._adaptation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._adaptation = state["adaptation"]
