"""Turns rewards into an advantage for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from etude.algorithms.user_functions import user_advantage
from etude.config.algorithm import OnlineConfig, PpoConfig
from etude.objectives.advantages import centred, explained_variance, gae, leave_one_out, normalised, whitened
from etude.types import Episode, Metrics

_BY_NAME = {"normalised": normalised, "centred": centred, "leave_one_out": leave_one_out, "greedy": centred}


@dataclass
class Reply:
    """An episode with a reward, and what is known of it so far. Each tensor has a number for each token.

    The tensors stay on the CPU, since work on one reply at a time would be all launches and waits on a GPU.
    """

    group: int
    sample: int
    episode: Episode
    reward: float
    """The episode's reward, less its length penalty."""
    baseline: float | None
    """The reward of the group's greedy reply, for an algorithm that samples one."""
    advantages: Tensor
    advantage: float = 0.0
    """The mean of `advantages`, and in a distillation of the teacher's part too."""
    weight: float = 0.0
    """The weight of each of the reply's tokens in its minibatch's loss."""
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    """In a distillation, the update adds these to `advantages`, less the student's log-probs."""
    penalties: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None


def by_group(replies: Sequence[Reply]) -> list[list[Reply]]:
    return [list(group) for _, group in groupby(replies, key=lambda reply: reply.group)]


def length_penalty(length: int, limit: int, share: float) -> float:
    """Returns a penalty that rises in a line from 0 to 1 over the last `share` of the limit."""
    return min(1.0, max(0.0, 1 - (limit - length) / (share * limit))) if share else 0.0


def _gae_of_each(rewards: list[Tensor], values: list[Tensor], gamma: float, lam: float) -> Tensor:
    """Returns the GAE advantages of replies of any lengths, laid end to end as [tokens]."""
    padded = gae(pad_sequence(rewards), pad_sequence(values), gamma, lam)
    return torch.cat([padded[: len(token_rewards), index] for index, token_rewards in enumerate(rewards)])


class AdvantageEstimator:
    def __init__(self, config: OnlineConfig) -> None:
        self._config, self._kind = config, config.resolved.advantage
        by_token = self._kind in ("whitened", "gae")
        self._in_group = None if by_token else _BY_NAME.get(str(self._kind)) or user_advantage(self._kind)

    def assign(self, replies: Sequence[Reply]) -> Metrics:
        """Sets the advantages of all of a step's replies. It takes them at once, since whitening is over them all."""
        if self._in_group is None:
            return self._by_token(replies)
        for group in by_group(replies):
            rewards = [r.reward - (0.0 if r.penalties is None else r.penalties.sum().item()) for r in group]
            baseline = group[0].baseline  # where the greedy reply got no reward, the group's mean stands in
            advantages = self._in_group(rewards) if baseline is None else [reward - baseline for reward in rewards]
            for reply, advantage in zip(group, advantages, strict=True):
                reply.advantage = reply.advantages[:] = advantage
        return {}

    def _by_token(self, replies: Sequence[Reply]) -> Metrics:
        """Sets advantages by GAE. Without a critic every value is 0, and they are the plain returns."""
        ppo = self._config if isinstance(self._config, PpoConfig) else None
        zeros = [torch.zeros_like(reply.advantages) for reply in replies]
        rewards = [z.clone() if r.penalties is None else -r.penalties for r, z in zip(replies, zeros, strict=True)]
        for reply_advantages, reply in zip(rewards, replies, strict=True):
            reply_advantages[-1] += reply.reward
        values = [z if r.old_values is None else r.old_values for r, z in zip(replies, zeros, strict=True)]
        lengths = list(map(len, zeros))
        advantages = _gae_of_each(rewards, values, *((ppo.gamma, ppo.lam) if ppo else (1.0, 1.0)))
        returns = advantages + torch.cat(values)
        if ppo is None or ppo.whiten:
            advantages = whitened(advantages)
        for reply, reply_advantages, targets in zip(
            replies, advantages.split(lengths), returns.split(lengths), strict=True
        ):
            reply.advantages, reply.advantage, reply.returns = reply_advantages, reply_advantages.mean().item(), targets
        if ppo is None:
            return {}
        # Against what was really earned. GAE's own targets lean on the critic, and would flatter it.
        earned = _gae_of_each(rewards, zeros, ppo.gamma, 1.0)
        explained = explained_variance(torch.cat(values), earned)
        return {"value/mean": torch.cat(values).mean().item()} | (
            {} if explained is None else {"value/explained_variance": explained}
        )
