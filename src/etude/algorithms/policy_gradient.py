"""GRPO: each reply's tokens are pushed up or down by how its reward compares with its group's."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from etude.algorithms.reference import Reference
from etude.config.algorithm import GrpoConfig
from etude.errors import RunError
from etude.learner import Batch, Learner
from etude.objectives.advantages import normalised
from etude.objectives.kl import KL_ESTIMATORS
from etude.objectives.losses import WEIGHTINGS, clipped_surrogate, mismatch_weights, ratio
from etude.types import Episode, Group, Lesson, Metrics

log = logging.getLogger("etude")


@dataclass(frozen=True)
class _Reply:
    """An episode with a reward, and what is known of its tokens so far."""

    group: int
    sample: int
    episode: Episode
    advantage: float = 0.0
    weight: float = 0.0
    """Of each of its tokens in its update's loss."""
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None


class PolicyGradient:
    def __init__(self, learner: Learner, config: GrpoConfig, max_logprob_gap: float) -> None:
        self._learner, self._config, self._max_gap = learner, config, max_logprob_gap
        self._reference = Reference(learner.policy, config) if config.kl_coef else None
        self._kl = KL_ESTIMATORS[config.kl_estimator or ("k3" if config.kl_in == "loss" else "k1")]
        self._kl_in_loss = bool(config.kl_coef) and config.kl_in == "loss"
        self._kl_in_reward = bool(config.kl_coef) and config.kl_in == "reward"

    def learn(self, groups: Sequence[Group], step: int) -> Lesson:
        config, count = self._config, self._config.minibatches
        minibatches = [replies for first in range(count) if (replies := self._prepare(groups, first, count))]
        if not minibatches:
            log.warning(f"Step {step}: no episode has a reward, so there is no update.")
        measured: dict[str, list[float]] = defaultdict(list)
        for replies in minibatches * config.epochs:
            for name, value in self._update(replies).items():
                measured[name].append(value)
        metrics = {name: fmean(values) for name, values in measured.items()}
        if self._learner.tally.skipped:
            metrics["updates/skipped"] = self._learner.tally.skipped
        if self._reference:
            metrics["kl_coef"] = self._reference.coefficient
            self._reference.end_step(step, metrics.get("kl"))
        advantages = [[0.0] * len(group.episodes) for group in groups]
        for reply in (reply for replies in minibatches for reply in replies):
            advantages[reply.group][reply.sample] = reply.advantage
        return Lesson(advantages, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._reference.state_dict() if self._reference else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._reference and state["reference"]:
            self._reference.load_state_dict(state["reference"])

    def _prepare(self, groups: Sequence[Group], first: int, stride: int) -> list[_Reply]:
        """One minibatch. Its weights are fixed here, before it is split, so no split changes its gradient."""
        replies = [
            _Reply(index, sample, episode)
            for index in range(first, len(groups), stride)
            for sample, episode in enumerate(groups[index].episodes)
            if episode.reward is not None
        ]
        if not replies:
            return []
        if self._reference:
            with self._reference.in_place_of_policy():
                replies = self._with_logprobs(replies, "ref_logprobs")
        if self._kl_in_reward:
            replies = self._with_logprobs(replies, "old_logprobs")
        advantages = [a for group in _by_group(replies) for a in normalised([self._reward(reply) for reply in group])]
        weights = WEIGHTINGS[self._config.weighting]([reply.episode.action_count for reply in replies])
        replies = [replace(r, advantage=a, weight=w) for r, a, w in zip(replies, advantages, weights, strict=True)]
        if not self._reference:
            # These add nothing to the gradient. If that is all of them, one group stays, to watch the sampler's gap.
            replies = [reply for reply in replies if reply.advantage] or _by_group(replies)[0]
        if not self._kl_in_reward and self._config.minibatches * self._config.epochs > 1:
            replies = self._with_logprobs(replies, "old_logprobs")
        return replies

    def _with_logprobs(self, replies: list[_Reply], field: str) -> list[_Reply]:
        each = self._learner.logprobs(_batch(replies)).split([reply.episode.action_count for reply in replies])
        changes: list[dict[str, Any]] = [{field: logprobs} for logprobs in each]
        return [replace(reply, **change) for reply, change in zip(replies, changes, strict=True)]

    def _reward(self, reply: _Reply) -> float | None:
        if not (self._reference and self._kl_in_reward):
            return reply.episode.reward
        assert reply.episode.reward is not None and reply.old_logprobs is not None and reply.ref_logprobs is not None
        kl = self._kl(reply.old_logprobs, reply.ref_logprobs).sum().item()
        return reply.episode.reward - self._reference.coefficient * kl

    def _update(self, replies: list[_Reply]) -> Metrics:
        config, device = self._config, self._learner.policy.backend.device
        per_token = [(r.advantage, r.weight, logprob) for r in replies for logprob in _sampler_logprobs(r.episode)]
        advantages, weights, sampler = torch.tensor(per_token, device=device).T
        old, ref = _joined([r.old_logprobs for r in replies]), _joined([r.ref_logprobs for r in replies])

        def loss(logprobs: Tensor, part: slice) -> Tensor:
            old_part = logprobs.detach() if old is None else old[part]  # with one update, this policy sampled
            losses = clipped_surrogate(ratio(logprobs, old_part), advantages[part], config.clip_low, config.clip_high)
            if config.mismatch_cap:
                losses = losses * mismatch_weights(old_part, sampler[part], config.mismatch_cap)
            if self._reference and self._kl_in_loss and ref is not None:
                losses = losses + self._reference.coefficient * self._kl(logprobs, ref[part])
            return torch.sum(losses * weights[part])

        if self._kl_in_loss or advantages.any():
            logprobs = self._learner.backward(_batch(replies), loss)
        else:
            logprobs = self._learner.logprobs(_batch(replies))
        before = logprobs if old is None else old
        metrics = {"loss": loss(logprobs, slice(None)).item(), "sampler/logprob_gap": self._gap(before, sampler)}
        if ref is not None:
            metrics["kl"] = self._kl(before, ref).mean().item()
        if (norm := self._learner.step()) is None:
            return {}
        return metrics | {"grad_norm": norm}

    def _gap(self, trainer_logprobs: Tensor, sampler_logprobs: Tensor) -> float:
        gap = (trainer_logprobs - sampler_logprobs).abs().mean().item()
        if gap > self._max_gap:
            raise RunError(
                f"The sampler's log-probs differ from the trainer's by {gap:.3g} on average, which is past "
                f"rollout.max_logprob_gap ({self._max_gap:g}). They are not running the same policy, so this step "
                "was not learned from."
            )
        return gap


def _by_group(replies: Sequence[_Reply]) -> list[list[_Reply]]:
    return [list(group) for _, group in groupby(replies, key=lambda reply: reply.group)]


def _batch(replies: Sequence[_Reply]) -> Batch:
    return [[part for reply in group for part in reply.episode.trajectories] for group in _by_group(replies)]


def _sampler_logprobs(episode: Episode) -> list[float]:
    return [logprob for trajectory in episode.trajectories for logprob in trajectory.sampler_logprobs]


def _joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    known = [part for part in parts if part is not None]
    return torch.cat(known) if known else None
