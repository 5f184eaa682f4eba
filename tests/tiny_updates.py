"""An algorithm and its learner on a tiny model, with each update's gradient kept."""

import copy
import statistics
from dataclasses import replace

import tiny
import torch

from etude.config.optim import OptimConfig
from etude.config.tree import Config
from etude.optim.learner import Learner
from etude.training.build import build_algorithm
from etude.tuners.base import Tuner
from etude.types import Episode, Group, Task

SHAPES = ((7, (1, 9, 4, 2)), (2, (3, 12, 5)), (12, (2, 6)))
REWARDS = ((1, 0, 0.5, None), (0.35, 0.35, 0.35), (-1, 2))
TEMPERATURE, MAX_NEW_TOKENS = 0.7, 12


class Unchanged(Tuner):
    def attach(self):
        """The network comes with its weights already trainable."""


class Setup:
    def __init__(self, micro_batch_tokens=1000, family="llama", tuner="lora", dtype="float32", optim=None, **algorithm):
        self.policy = tiny.tuned(family, tuner, dtype)
        rollout = {"temperature": TEMPERATURE, "max_new_tokens": MAX_NEW_TOKENS}
        config = Config(model={"path": "tiny"}, algorithm=algorithm, rollout=rollout, optim={"lr": 1e-3})
        self.start = copy.deepcopy(self.policy.network)
        optim = OptimConfig(
            **{"lr": 1e-3, "micro_batch_tokens": micro_batch_tokens, "max_grad_norm": None} | (optim or {})
        )
        tuner, offline = Unchanged(self.policy.network, None, 0, 0), bool(config.algorithm.row_format)
        self.learner = Learner(self.policy, tuner, optim, TEMPERATURE, whole_groups=offline)
        self.algorithm = build_algorithm(self.learner, config)
        self.weights_at_update = []
        """The network's state as it was when each gradient was taken."""
        self.gradients, self.tokens_per_pass = [], []
        self.learner.optimizer.register_step_pre_hook(self._keep_gradient)
        self.policy.network.get_input_embeddings().register_forward_hook(self._count_rows)

    def learn(self, groups, step):
        return self.algorithm.update(self.algorithm.advantages(groups), step)

    def groups(self, rewards=REWARDS, sampler_error=0.0):
        def episode(trajectory, reward):
            with torch.no_grad():
                logprobs = tiny.one_at_a_time(self.policy.network, [trajectory], TEMPERATURE) + sampler_error
            trajectory = replace(trajectory, sampler_logprobs=tuple(logprobs.tolist()))
            return Episode(
                (trajectory,),
                (),
                "",
                "length" if len(trajectory.actions) == MAX_NEW_TOKENS else "eos",
                0,
                reward=reward,
            )

        pairs = zip(tiny.random_groups(0, SHAPES), rewards, strict=True)
        groups = [Group(Task("?"), tuple(map(episode, trajectories, scores))) for trajectories, scores in pairs]
        self.tokens_per_pass.clear()
        return groups

    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.policy.trainable().values()])

    def formula(self, groups, kl_in_loss=0.0, kl_in_reward=0.0, per_reply=False):
        """The gradient of GRPO's loss at the present weights."""
        terms = []
        for group in groups:
            scored = [episode for episode in group.episodes if episode.reward is not None]
            ours = [tiny.one_at_a_time(self.policy.network, e.trajectories, TEMPERATURE) for e in scored]
            theirs = [tiny.one_at_a_time(self.start, e.trajectories, TEMPERATURE).detach() for e in scored]
            gaps = [policy - reference for policy, reference in zip(ours, theirs, strict=True)]
            rewards = [e.reward - kl_in_reward * gap.sum().item() for e, gap in zip(scored, gaps, strict=True)]
            for logprobs, gap, reward in zip(ours, gaps, rewards, strict=True):
                advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
                terms.append(-advantage * logprobs + kl_in_loss * ((-gap).exp() + gap - 1))
        loss = torch.stack([term.mean() for term in terms]).mean() if per_reply else torch.cat(terms).mean()
        return self.gradient_of(loss)

    def gradient_of(self, loss):
        parts = torch.autograd.grad(loss, list(self.policy.trainable().values()), materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def _keep_gradient(self, *_):
        self.weights_at_update.append({name: value.clone() for name, value in self.policy.network.state_dict().items()})
        self.gradients.append(torch.cat([parameter.grad.flatten() for parameter in self.policy.trainable().values()]))

    def _count_rows(self, layer, inputs, output):
        self.tokens_per_pass.append(inputs[0].numel())


def assert_same_gradient(found, wanted):
    assert wanted.norm() > 0.01
    assert (found - wanted).norm() < 1e-4 * wanted.norm()
