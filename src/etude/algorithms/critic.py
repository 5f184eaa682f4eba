"""PPO's estimate of what a reply will earn, from the state before each of its tokens."""

from typing import Any

import torch
from torch import Tensor

from etude.config.algorithm import PpoConfig
from etude.model.base import move_towards
from etude.model.heads import ScalarHead
from etude.model.policy import Policy
from etude.optim.learner import Learner
from etude.optim.micro_batches import Batch


class Critic:
    """A value head on the policy's states, or on those of `body`, which is the same weights with another adapter."""

    def __init__(self, learner: Learner, config: PpoConfig, body: Policy | None) -> None:
        self.config, self._policy, self._body = config, learner.policy, body
        self._head = ScalarHead(learner.policy.network, bias=True)
        trainable = dict(self._head.named_parameters()) | (body.trainable() if body else {})
        self._parameters = {f"critic.{name}": parameter for name, parameter in trainable.items()}
        learner.add_parameters(self._parameters, config.critic.lr)

    @property
    def reads_policy_states(self) -> bool:
        return self._body is None

    def values(self, groups: Batch, policy_states: Tensor | None = None) -> Tensor:
        """Returns each action's value, as [tokens]. The policy gets a gradient only through `policy_states`."""
        states = self._body.states(groups) if self._body else policy_states
        if states is None:
            with torch.no_grad():
                states = self._policy.states(groups)
        values: Tensor = self._head(states)
        return values

    def state_dict(self) -> dict[str, Any]:
        return dict(self._parameters)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        move_towards(self._parameters, state, decay=0)
