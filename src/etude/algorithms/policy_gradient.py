"""Every online algorithm: a reply's tokens are pushed up or down by their advantages. The presets differ in parts."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.advantages import AdvantageEstimator, Reply, by_group, length_penalty
from etude.algorithms.critic import Critic
from etude.algorithms.own_functions import own_loss
from etude.algorithms.reference import KlPenalty
from etude.config.algorithm import LOSSES, OnlineConfig
from etude.config.rollout import RolloutConfig
from etude.errors import RunError
from etude.kernels.inputs import upload
from etude.objectives import losses as objectives
from etude.optim.learner import Learner, Loss
from etude.optim.micro_batches import Batch, lying_in
from etude.types import Episode, Group, Metrics, UpdateResult

log = logging.getLogger("etude")


class PolicyGradient:
    def __init__(
        self, learner: Learner, config: OnlineConfig, rollout: RolloutConfig, critic: Critic | None = None
    ) -> None:
        self._learner, self._config, self._rollout, self._critic = learner, config, rollout, critic
        self._parts = config.parts
        self._estimator = AdvantageEstimator(config)
        self._own_loss = None if self._parts.loss in LOSSES else own_loss(self._parts.loss)
        self._kl = KlPenalty(learner.policy, config) if config.kl_coef else None
        kl_in_loss = self._kl and not self._kl.in_reward
        self._only_advantages_teach = not (kl_in_loss or critic or config.entropy_coef or self._own_loss)

    def learn(self, groups: Sequence[Group], step: int) -> UpdateResult:
        config, count = self._config, self._config.minibatches
        replies = self._scored(groups)
        parts = [part for first in range(count) if (part := [r for r in replies if r.group % count == first])]
        for part in parts:
            self._look_before_credit(part)
        metrics = self._estimator.assign(replies) if replies else {}
        minibatches = [kept for part in parts if (kept := self._weighted(part))]
        if not minibatches:
            cause = "every reply was cut off, and so masked" if replies else "no episode has a reward"
            log.warning(f"Step {step}: {cause}, so there is no update.")
        warming_up = self._critic is not None and step <= self._critic.config.critic.warmup_steps
        measured: dict[str, list[float]] = defaultdict(list)
        for part in minibatches * config.epochs:
            for name, value in (self._update_critic(part) if warming_up else self._update(part)).items():
                measured[name].append(value)
        metrics |= {name: fmean(values) for name, values in measured.items()}
        if self._kl:
            metrics["kl_coef"] = self._kl.coefficient
            if "kl" in metrics:
                self._kl.adapt(metrics["kl"])
            self._kl.end_step(step)
        advantages = [[0.0] * len(group.episodes) for group in groups]
        for reply in replies:
            advantages[reply.group][reply.sample] = reply.advantage
        return UpdateResult(advantages, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._kl and self._kl.state_dict(), "critic": self._critic and self._critic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._kl and state["reference"]:
            self._kl.load_state_dict(state["reference"])
        if self._critic:
            self._critic.load_state_dict(state["critic"])

    def _scored(self, groups: Sequence[Group]) -> list[Reply]:
        def shaped(episode: Episode | None) -> float | None:
            if episode is None or episode.reward is None:
                return None
            limit = self._rollout.most_actions
            return episode.reward - length_penalty(episode.action_count, limit, self._parts.length_penalty)

        return [
            Reply(index, sample, episode, reward, shaped(group.greedy), torch.zeros(episode.action_count))
            for index, group in enumerate(groups)
            for sample, episode in enumerate(group.episodes)
            if (reward := shaped(episode)) is not None
        ]

    def _look_before_credit(self, replies: list[Reply]) -> None:
        if self._kl:
            with self._kl.in_place_of_policy():
                _share_out(replies, "ref_logprobs", self._learner.outputs(_batch(replies)))
        if self._critic or (self._kl and self._kl.in_reward):
            self._look_at_old(replies)
        if self._kl and self._kl.in_reward:
            kl = self._kl.estimate(_joined(replies, "old_logprobs"), _joined(replies, "ref_logprobs"))
            _share_out(replies, "penalties", self._kl.coefficient * kl)

    def _look_at_old(self, replies: list[Reply]) -> None:
        logprobs, _, values = self._learner.outputs(_batch(replies), self._read).unbind(1)
        _share_out(replies, "old_logprobs", logprobs)
        _share_out(replies, "old_values", values)

    def _weighted(self, replies: list[Reply]) -> list[Reply]:
        """One minibatch. Its weights are fixed here, before it is split, so no split changes its gradient."""
        config = self._config
        replies = [reply for reply in replies if not (config.mask_cut_off and reply.episode.cut_off)]
        if not replies:
            return []
        lengths = [reply.episode.action_count for reply in replies]
        weights = objectives.token_weights(self._parts.weighting, lengths, self._rollout.most_actions)
        for reply, weight in zip(replies, weights, strict=True):
            reply.weight = weight
        if self._only_advantages_teach and not self._kl:
            # These add nothing to the gradient. If that is all of them, one group stays, to watch the sampler's gap.
            replies = [reply for reply in replies if reply.advantages.any()] or by_group(replies)[0]
        if replies[0].old_logprobs is None and config.minibatches * config.epochs > 1:
            self._look_at_old(replies)
        return replies

    def _read(self, groups: Batch) -> Tensor:
        """For each action its log-prob, entropy and value. What no part needs is left at 0."""
        critic, policy = self._critic, self._learner.policy
        states = critic is not None and critic.reads_policy_states
        found = policy.forward(groups, self._rollout.temperature, entropy=self._config.entropy_coef > 0, states=states)
        columns = (found.logprobs, found.entropies, critic.values(groups, found.states) if critic else None)
        return torch.stack([torch.zeros_like(found.logprobs) if column is None else column for column in columns], 1)

    def _update(self, replies: list[Reply]) -> Metrics:
        config, kl, batch = self._config, self._kl, _batch(replies)
        paths = [(reply.weight, path) for reply in replies for path in reply.episode.trajectories]
        lengths, advantages = [len(path.actions) for _, path in paths], self._on_device(replies, "advantages")
        weights = upload(np.repeat([weight for weight, _ in paths], lengths), advantages.device, torch.float32)
        sampler = upload(np.concatenate([path.sampler_logprobs for _, path in paths]), weights.device, torch.float32)
        old = None if replies[0].old_logprobs is None else self._on_device(replies, "old_logprobs")
        ref = self._on_device(replies, "ref_logprobs") if kl else advantages
        value_share = self._value_share(replies) if self._critic else None

        def policy_share(outputs: Tensor, part: slice) -> Tensor:
            logprobs, entropies, _ = outputs.unbind(1)
            before = logprobs.detach() if old is None else old[part]  # with one update, this policy sampled
            losses = self._surrogate(logprobs, before, advantages[part], lengths[lying_in(part, lengths)])
            if config.mismatch_cap:
                losses = losses * objectives.mismatch_weights(before, sampler[part], config.mismatch_cap)
            if kl and not kl.in_reward:
                losses = losses + kl.coefficient * kl.estimate(logprobs, ref[part])
            return torch.sum((losses - config.entropy_coef * entropies) * weights[part])

        def loss(outputs: Tensor, part: slice) -> Tensor:
            if self._critic is None or value_share is None:
                return policy_share(outputs, part)
            return policy_share(outputs, part) + self._critic.config.value_coef * value_share(outputs[:, 2], part)

        if any(reply.advantages.any() for reply in replies) or not self._only_advantages_teach:
            outputs = self._learner.backward(batch, loss, self._read)
        else:
            outputs = self._learner.outputs(batch, self._read)
        logprobs, whole = outputs[:, 0], slice(0, len(outputs))
        before = logprobs if old is None else old
        metrics = {"loss": policy_share(outputs, whole).item(), "sampler/logprob_gap": self._gap(before, sampler)}
        if value_share:
            metrics["value/loss"] = value_share(outputs[:, 2], whole).item()
        if kl:
            metrics["kl"] = kl.estimate(before, ref).mean().item()
        if self._parts.loss == "clip" and config.minibatches * config.epochs > 1:
            moved = self._ratios(logprobs, before, lengths) - 1
            stopped = (moved > self._parts.clip_high).where(advantages > 0, moved < -self._parts.clip_low)
            metrics["updates/clipped"] = stopped.logical_and(advantages).float().mean().item()
        norm = self._learner.step()
        return {} if norm is None else metrics | {"grad_norm": norm}

    def _update_critic(self, replies: list[Reply]) -> Metrics:
        assert self._critic is not None
        share, weight = self._value_share(replies), self._critic.config.value_coef
        values = self._learner.backward(
            _batch(replies), lambda values, part: weight * share(values, part), self._critic.values, policy=False
        )
        applied = self._learner.step(policy=False) is not None
        return {"value/loss": share(values, slice(None)).item()} if applied else {}

    def _value_share(self, replies: list[Reply]) -> Loss:
        """From some tokens' values to their share of the mean value loss."""
        assert self._critic is not None
        old, returns = self._on_device(replies, "old_values"), self._on_device(replies, "returns")
        clip = self._critic.config.value_clip
        return lambda values, part: objectives.value_loss(values, old[part], returns[part], clip).sum() / len(old)

    def _on_device(self, replies: Sequence[Reply], field: str) -> Tensor:
        return upload(_joined(replies, field), self._learner.policy.backend.device)

    def _surrogate(self, logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int]) -> Tensor:
        parts = self._parts
        if self._own_loss:
            return torch.cat(list(map(self._own_loss, *(each.split(lengths) for each in (logprobs, old, advantages)))))
        if parts.loss == "reinforce":
            return objectives.reinforce(logprobs, advantages)
        ratios = self._ratios(logprobs, old, lengths)
        if parts.loss == "cispo":
            return objectives.cispo(logprobs, ratios, advantages, self._config.cispo_cap)
        return objectives.clipped_surrogate(ratios, advantages, parts.clip_low, parts.clip_high, self._config.dual_clip)

    def _ratios(self, logprobs: Tensor, old: Tensor, lengths: list[int]) -> Tensor:
        if self._parts.ratio == "token":
            return objectives.ratio(logprobs, old)
        return objectives.reply_ratio(logprobs, old, lengths, mean=self._parts.ratio == "mean")

    def _gap(self, trainer_logprobs: Tensor, sampler_logprobs: Tensor) -> float:
        gap, limit = (trainer_logprobs - sampler_logprobs).abs().mean().item(), self._rollout.max_logprob_gap
        if gap > limit:
            raise RunError(
                f"The sampler's log-probs differ from the trainer's by {gap:.3g} on average, which is past "
                f"rollout.max_logprob_gap ({limit:g}). They are not running the same policy, so this step "
                "was not learned from."
            )
        return gap


def _batch(replies: Sequence[Reply]) -> Batch:
    return [[path for reply in group for path in reply.episode.trajectories] for group in by_group(replies)]


def _joined(replies: Sequence[Reply], field: str) -> Tensor:
    return torch.cat([getattr(reply, field) for reply in replies])


def _share_out(replies: Sequence[Reply], field: str, values: Tensor) -> None:
    for reply, own in zip(replies, values.cpu().split([reply.episode.action_count for reply in replies]), strict=True):
        setattr(reply, field, own)
