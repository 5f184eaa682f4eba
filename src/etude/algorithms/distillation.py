"""Implements on-policy distillation: a token's advantage is the teacher's log-prob of it, less the student's."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from etude.algorithms.advantages import Reply
from etude.algorithms.policy_gradient import PolicyGradient
from etude.algorithms.teachers import Teacher
from etude.config.algorithm import DistillConfig
from etude.config.rollout import RolloutConfig
from etude.errors import RunError
from etude.optim.learner import Learner
from etude.types import Group, Metrics, UpdateResult

_LOWEST_LOGPROB = -100.0
"""A token that the teacher rules out counts as this unlikely, so that its advantage is finite."""


class Distillation(PolicyGradient):
    """Gives each reply its teacher's log-probs. The update subtracts the student's, which it computes anyway."""

    def __init__(self, learner: Learner, config: DistillConfig, rollout: RolloutConfig, teacher: Teacher) -> None:
        super().__init__(learner, config, rollout)
        self._teacher, self._reward_coef = teacher, config.reward_coef
        self._only_advantages_teach = False

    def assess(self, groups: Sequence[Group]) -> UpdateResult:
        """Measures the KL from the student to the teacher on the student's samples, as `loss`, with no update."""
        replies = self._replies(groups)
        by_episode = [[0.0] * len(group.episodes) for group in groups]
        for reply in replies:
            by_episode[reply.group][reply.sample] = _teachers_lead(reply)
        lengths = [reply.episode.action_count for reply in replies]
        return UpdateResult(
            by_episode, {"loss": -fmean(list(map(_teachers_lead, replies)), lengths)} if replies else {}
        )

    def _replies(self, groups: Sequence[Group]) -> list[Reply]:
        """Returns every episode in which the student wrote something, whether or not it has a reward."""
        rewarded = {(reply.group, reply.sample): reply for reply in super()._replies(groups)}
        replies = [
            rewarded.get((index, sample)) or Reply(index, sample, episode, 0.0, None, torch.zeros(episode.action_count))
            for index, group in enumerate(groups)
            for sample, episode in enumerate(group.episodes)
            if episode.action_count
        ]
        if replies:
            lengths = [reply.episode.action_count for reply in replies]
            for reply, logprobs in zip(replies, self._teacher_logprobs(groups).split(lengths), strict=True):
                reply.teacher_logprobs = logprobs
        return replies

    def _assign(self, replies: list[Reply]) -> Metrics:
        """Sets the part of each advantage that comes from the reward, and the mean of the whole for the logs."""
        rewarded = [reply for reply in replies if reply.episode.counted_reward is not None]
        metrics = super()._assign(rewarded) if self._reward_coef else {}
        for reply in replies:
            reply.advantages = self._reward_coef * reply.advantages
            reply.advantage = self._reward_coef * reply.advantage + _teachers_lead(reply)
        return metrics

    def _teacher_logprobs(self, groups: Sequence[Group]) -> Tensor:
        """Returns the teacher's log-prob of every action of the groups, as [tokens]."""
        logprobs = self._teacher.logprobs(groups)
        if logprobs.isnan().any():
            raise RunError("The teacher's log-probs are not numbers, so this step was not learned from.")
        return logprobs.clamp(min=_LOWEST_LOGPROB)


def _teachers_lead(reply: Reply) -> float:
    """Returns the mean over a reply's tokens of the teacher's log-prob less the sampler's."""
    assert reply.teacher_logprobs is not None
    sampled = fmean(value for trajectory in reply.episode.trajectories for value in trajectory.sampler_logprobs)
    return reply.teacher_logprobs.mean().item() - sampled
