"""Implements every online algorithm: the tokens of a reply are made more or less likely by their advantages."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from etude.algorithms.advantages import AdvantageEstimator, Reply, by_group, length_penalty
from etude.algorithms.critic import Critic
from etude.algorithms.policy_losses import POLICY_LOSSES, LossInputs, policy_loss, ratios
from etude.algorithms.reference import KlPenalty
from etude.algorithms.tokens import TokenOutputs, TokenTargets
from etude.config.algorithm import OnlineConfig
from etude.config.rollout import RolloutConfig
from etude.errors import RunError
from etude.objectives import losses as objectives
from etude.optim.learner import Learner
from etude.optim.micro_batches import Batch
from etude.optim.steering import movement
from etude.types import Episode, Group, Metrics, UpdateResult

log = logging.getLogger("etude")

_MEASURED_SHARE = 0.25
"""An update's KL is measured on this share of the groups that taught, since that takes another forward pass."""


@dataclass(frozen=True)
class StepAdvantages:
    """Holds a step's replies once their advantages and their weights in the loss are known."""

    minibatches: list[list[Reply]]
    by_episode: list[list[float]]
    """The mean advantage of each episode, by group. An episode with no reward has 0."""
    metrics: Metrics
    any_reward: bool


class PolicyGradient:
    def __init__(
        self,
        learner: Learner,
        config: OnlineConfig,
        rollout: RolloutConfig,
        critic: Critic | None = None,
        *,
        measures_updates: bool = False,
    ) -> None:
        """With `measures_updates`, a short forward pass after each update gives the metric `updates/kl`."""
        self._measures_updates = measures_updates
        self._learner, self._config, self._rollout, self._critic = learner, config, rollout, critic
        self._resolved, self._device = config.resolved, learner.policy.backend.device
        self._estimator, self._policy_loss = AdvantageEstimator(config), policy_loss(self._resolved.loss)
        self._kl = KlPenalty(learner.policy, config) if config.kl_coef else None
        kl_in_loss, user_loss = self._kl and not self._kl.in_reward, self._resolved.loss not in POLICY_LOSSES
        self._only_advantages_teach = not (kl_in_loss or critic or config.entropy_coef or user_loss)

    def advantages(self, groups: Sequence[Group]) -> StepAdvantages:
        replies, count = self._replies(groups), self._config.minibatches
        dealt = [[reply for reply in replies if reply.group % count == first] for first in range(count)]
        minibatches = [minibatch for minibatch in dealt if minibatch]
        for minibatch in minibatches:
            self._add_kl_and_values(minibatch)
        metrics = self._assign(replies)
        by_episode = [[0.0] * len(group.episodes) for group in groups]
        for reply in replies:
            by_episode[reply.group][reply.sample] = reply.advantage
        return StepAdvantages(
            [kept for minibatch in minibatches if (kept := self._weighted(minibatch))],
            by_episode,
            metrics,
            bool(replies),
        )

    def update(self, advantages: StepAdvantages, step: int) -> UpdateResult:
        if not advantages.minibatches:
            cause = "every reply was cut off, and so masked" if advantages.any_reward else "no episode has a reward"
            log.warning(f"Step {step}: {cause}, so there is no update.")
        warming_up = self._critic is not None and step <= self._critic.config.critic.warmup_steps
        measured: dict[str, list[float]] = defaultdict(list)
        for replies in advantages.minibatches * self._config.epochs:
            update_metrics = self._update_critic(replies) if warming_up else self._update_policy(replies, step)
            for name, value in update_metrics.items():
                measured[name].append(value)
        metrics = advantages.metrics | {name: fmean(values) for name, values in measured.items()}
        if self._kl:
            metrics["kl_coef"] = self._kl.coefficient
            if "kl" in metrics:
                self._kl.adapt(metrics["kl"])
            self._kl.end_step(step)
        return UpdateResult(advantages.by_episode, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._kl and self._kl.state_dict(), "critic": self._critic and self._critic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._kl and state["reference"]:
            self._kl.load_state_dict(state["reference"])
        if self._critic:
            self._critic.load_state_dict(state["critic"])

    def _assign(self, replies: list[Reply]) -> Metrics:
        """Sets the replies' advantages."""
        return self._estimator.assign(replies) if replies else {}

    def _replies(self, groups: Sequence[Group]) -> list[Reply]:
        """Returns the episodes that have a reward, less their length penalty."""

        def shaped(episode: Episode | None) -> float | None:
            if episode is None or episode.counted_reward is None:
                return None
            limit = self._rollout.most_actions
            return episode.counted_reward - length_penalty(episode.action_count, limit, self._resolved.length_penalty)

        def baseline(greedy: Episode | None) -> float | None:
            return None if greedy is None or greedy.failed else shaped(greedy)  # a failure would flatter every reply

        return [
            Reply(index, sample, episode, reward, baseline(group.greedy), torch.zeros(episode.action_count))
            for index, group in enumerate(groups)
            for sample, episode in enumerate(group.episodes)
            if (reward := shaped(episode)) is not None
        ]

    def _add_kl_and_values(self, replies: list[Reply]) -> None:
        """Runs the forward passes that must come before the advantages: the reference's, and the critic's."""
        if self._kl:
            with self._kl.in_place_of_policy():
                ref_logprobs = self._learner.outputs(_batch(replies)).cpu()
            for reply, reply_penalties in zip(replies, ref_logprobs.split(_lengths(replies)), strict=True):
                reply.ref_logprobs = reply_penalties
        if self._critic or (self._kl and self._kl.in_reward):
            old_logprobs = self._add_old_outputs(replies)
        if self._kl and self._kl.in_reward:
            penalties = self._kl.coefficient * self._kl.estimate(old_logprobs, ref_logprobs)
            for reply, reply_penalties in zip(replies, penalties.split(_lengths(replies)), strict=True):
                reply.penalties = reply_penalties

    def _add_old_outputs(self, replies: list[Reply]) -> Tensor:
        """Gives each reply its log-probs and values under the present weights. Returns the log-probs, as [tokens]."""
        outputs = TokenOutputs.unstacked(self._learner.outputs(_batch(replies), self._forward).cpu())
        lengths = _lengths(replies)
        for reply, *reply_outputs in zip(
            replies, outputs.logprobs.split(lengths), outputs.values.split(lengths), strict=True
        ):
            reply.old_logprobs, reply.old_values = reply_outputs
        return outputs.logprobs.contiguous()

    def _weighted(self, replies: list[Reply]) -> list[Reply]:
        """Returns one minibatch. Its weights are fixed here, before it is split, so no split changes its gradient."""
        config = self._config
        replies = [reply for reply in replies if not (config.mask_cut_off and reply.episode.cut_off)]
        if not replies:
            return []
        weights = objectives.token_weights(self._resolved.weighting, _lengths(replies), self._rollout.most_actions)
        for reply, weight in zip(replies, weights, strict=True):
            reply.weight = weight
        if self._only_advantages_teach and not self._kl:
            # Replies with no advantage add nothing to the gradient. If none has any, one group stays, so that the
            # sampler's gap is still measured.
            replies = [reply for reply in replies if reply.advantages.any()] or by_group(replies)[0]
        if replies[0].old_logprobs is None and config.minibatches * config.epochs > 1:
            self._add_old_outputs(replies)
        return replies

    def _forward(self, groups: Batch) -> Tensor:
        """Returns the stacked `TokenOutputs` of the groups' actions. Unlike the reference, it replays their routing."""
        critic, policy = self._critic, self._learner.policy
        states = critic is not None and critic.reads_policy_states
        entropy = self._config.entropy_coef > 0
        found = policy.forward(groups, self._rollout.temperature, entropy=entropy, states=states, replay=True)
        zeros = torch.zeros_like(found.logprobs)
        entropies = zeros if found.entropies is None else found.entropies
        return TokenOutputs(
            found.logprobs, entropies, critic.values(groups, found.states) if critic else zeros
        ).stacked()

    def _loss(self, targets: TokenTargets, stacked: Tensor, part: slice) -> Tensor:
        """Returns the share of the minibatch's loss that comes from the tokens in `part`, given their outputs."""
        outputs, part_targets = TokenOutputs.unstacked(stacked), targets[part]
        loss = self._weighted_policy_loss(outputs, part_targets)
        if self._critic:
            loss = loss + self._critic.config.value_coef * self._weighted_value_loss(outputs.values, part_targets)
        return loss

    def _weighted_policy_loss(self, outputs: TokenOutputs, targets: TokenTargets) -> Tensor:
        config, kl, inputs = self._config, self._kl, _loss_inputs(outputs, targets)
        losses = self._policy_loss(inputs, config)
        if cap := config.mismatch_cap:
            losses = losses * objectives.mismatch_weights(inputs.old_logprobs, targets.sampler_logprobs, cap)
        if kl and not kl.in_reward:
            assert targets.ref_logprobs is not None
            losses = losses + kl.coefficient * kl.estimate(outputs.logprobs, targets.ref_logprobs)
        return torch.sum((losses - config.entropy_coef * outputs.entropies) * targets.weights)

    def _weighted_value_loss(self, values: Tensor, targets: TokenTargets) -> Tensor:
        """Returns these tokens' share of the minibatch's mean value loss."""
        assert self._critic is not None and targets.old_values is not None and targets.returns is not None
        losses = objectives.value_loss(values, targets.old_values, targets.returns, self._critic.config.value_clip)
        return losses.sum() / targets.minibatch_tokens

    def _update_policy(self, replies: list[Reply], step: int) -> Metrics:
        """Takes one optimiser update on a minibatch. Returns no metrics if the gradient was not finite."""
        batch, targets = _batch(replies), TokenTargets.of(replies, self._device)
        if any(reply.advantages.any() for reply in replies) or not self._only_advantages_teach:
            stacked = self._learner.backward(batch, partial(self._loss, targets), self._forward)
        else:
            stacked = self._learner.outputs(batch, self._forward)
        outputs = TokenOutputs.unstacked(stacked)
        gaps = (_loss_inputs(outputs, targets).old_logprobs - targets.sampler_logprobs).abs()
        metrics = self._measure(outputs, targets, gaps)
        self._check_sampler(gaps, replies, step)
        if (norm := self._learner.step()) is None:
            return {}
        moved = self._measure_update(replies, outputs.logprobs) if self._measures_updates else {}
        return metrics | {"grad_norm": norm} | moved

    def _measure_update(self, replies: list[Reply], logprobs: Tensor) -> Metrics:
        """Measures how far the policy has moved from the replies' [tokens] `logprobs`, on some groups that taught."""
        groups = by_group(replies)
        each = zip(groups, logprobs.split([sum(_lengths(group)) for group in groups]), strict=True)
        taught = [(group, before) for group, before in each if any(reply.advantages.any() for reply in group)]
        if not (sample := taught[: math.ceil(len(taught) * _MEASURED_SHARE)]):
            return {}
        after = self._learner.outputs(_batch([reply for group, _ in sample for reply in group]), self._forward)
        before = torch.cat([before for _, before in sample])
        return {"updates/kl": movement(before, TokenOutputs.unstacked(after).logprobs)}

    def _update_critic(self, replies: list[Reply]) -> Metrics:
        """Takes one optimiser update of the critic alone, during its warm-up."""
        assert self._critic is not None
        targets, weight = TokenTargets.of(replies, self._device), self._critic.config.value_coef

        def loss(values: Tensor, part: slice) -> Tensor:
            return weight * self._weighted_value_loss(values, targets[part])

        values = self._learner.backward(_batch(replies), loss, self._critic.values, policy=False)
        applied = self._learner.step(policy=False) is not None
        return {"value/loss": self._weighted_value_loss(values, targets).item()} if applied else {}

    def _measure(self, outputs: TokenOutputs, targets: TokenTargets, gaps: Tensor) -> Metrics:
        config, inputs = self._config, _loss_inputs(outputs, targets)
        metrics = {"loss": self._weighted_policy_loss(outputs, targets), "sampler/logprob_gap": gaps.mean()}
        if self._critic:
            metrics["value/loss"] = self._weighted_value_loss(outputs.values, targets)
        if self._kl and targets.ref_logprobs is not None:
            metrics["kl"] = self._kl.estimate(inputs.old_logprobs, targets.ref_logprobs).mean()
        if targets.teacher_logprobs is not None:
            metrics["teacher/kl"] = (inputs.old_logprobs - targets.teacher_logprobs).mean()
        if self._resolved.loss == "clip" and config.minibatches * config.epochs > 1:
            moved = ratios(inputs, config) - 1
            clipped = (moved > self._resolved.clip_high).where(inputs.advantages > 0, moved < -self._resolved.clip_low)
            metrics["updates/clipped"] = clipped.logical_and(inputs.advantages).float().mean()
        return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))

    def _check_sampler(self, gaps: Tensor, replies: list[Reply], step: int) -> None:
        """Stops the run if the sampler's log-probs are far from the trainer's. `gaps` is [tokens].

        Only replies that the present weights wrote count, since on older ones the gap includes the policy's own drift.
        """
        each = zip(replies, gaps.cpu().split(_lengths(replies)), strict=True)
        fresh = [reply_gaps for reply, reply_gaps in each if reply.episode.policy_version >= step - 1]
        if fresh and (gap := torch.cat(fresh).mean().item()) > (limit := self._rollout.max_logprob_gap):
            raise RunError(
                f"The sampler's log-probs differ from the trainer's by {gap:.3g} on average, which is past "
                f"rollout.max_logprob_gap ({limit:g}). They are not running the same policy, so this step "
                "was not learned from."
            )


def _loss_inputs(outputs: TokenOutputs, targets: TokenTargets) -> LossInputs:
    old_logprobs = outputs.logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs
    advantages = targets.advantages
    if targets.teacher_logprobs is not None:
        advantages = advantages + (targets.teacher_logprobs - old_logprobs)
    return LossInputs(outputs.logprobs, old_logprobs, advantages, targets.lengths)


def _batch(replies: Sequence[Reply]) -> Batch:
    return [[trajectory for reply in group for trajectory in reply.episode.trajectories] for group in by_group(replies)]


def _lengths(replies: Sequence[Reply]) -> list[int]:
    return [reply.episode.action_count for reply in replies]
