"""Lets an engine in this process go on sampling while the policy is being updated."""

from typing import Any

from etude.engines.interface import Engine
from etude.model.base import move_towards, sharing_weights
from etude.model.policy import Policy


class Lagging:
    """Hands it a twin of the policy, which shares the frozen weights and has its own copy of the rest."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._twin: Policy | None = None

    def refresh(self, policy: Policy) -> None:
        if self._twin is None:
            self._twin = policy.over(sharing_weights(policy.network))  # before any step, so nothing is resting yet
        own = dict(self._twin.network.named_parameters())
        move_towards({name: own[name] for name in policy.trainable()}, policy.trainable(), decay=0)
        move_towards(dict(self._twin.network.named_buffers()), dict(policy.network.named_buffers()), decay=0)
        self._engine.refresh(self._twin)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
