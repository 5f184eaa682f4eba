"""The offline algorithms, each as a score and a loss. docs/algorithms.md has the formulas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.algorithms.offline import Offline, Replies, gaps_of
from etude.config.algorithm import DpoConfig, KtoConfig, OrpoConfig, RewardModelConfig, SftConfig, SimpoConfig
from etude.model.heads import ScalarHead
from etude.objectives.preferences import bradley_terry, ipo, kto, log_odds
from etude.optim.learner import Learner
from etude.optim.micro_batches import Batch
from etude.types import Group, Metrics, Trajectory


def _mean_over_pairs(losses: Tensor, whole: Replies) -> Tensor:
    return losses.sum() / (len(whole.lengths) // 2)


class Sft(Offline[SftConfig]):
    def forward(self, groups: Batch) -> Tensor:
        """Returns the log-prob of each reply token times the weight of its turn, as [tokens]."""
        logprobs, paths = super().forward(groups), [path for group in groups for path in group]
        if not any(path.weights for path in paths):
            return logprobs
        return logprobs * logprobs.new_tensor(
            [one for path in paths for one in path.weights or [1] * len(path.actions)]
        )

    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        return sums / replies.lengths

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        return -sums.sum() / whole.lengths.sum()

    def measures(self, scores: Tensor, replies: Replies) -> Metrics:
        return {}


class Dpo(Offline[DpoConfig]):
    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        return self.config.beta * (sums - replies.ref_sums) / (replies.lengths if self.config.loss == "ipo" else 1)

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        gaps, beta = gaps_of(self.scores(sums, replies)), self.config.beta
        if self.config.loss == "ipo":
            return _mean_over_pairs(ipo(gaps / beta, beta), whole)
        return _mean_over_pairs(bradley_terry(gaps, self.config.label_smoothing), whole)


class Simpo(Offline[SimpoConfig]):
    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        return self.config.beta * sums / replies.lengths

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        return _mean_over_pairs(bradley_terry(gaps_of(self.scores(sums, replies)) - self.config.margin), whole)


class Orpo(Offline[OrpoConfig]):
    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        return log_odds(sums / replies.lengths)

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        preferring = _mean_over_pairs(bradley_terry(gaps_of(self.scores(sums, replies))), whole)
        return -sums[0::2].sum() / whole.lengths[0::2].sum() + self.config.beta * preferring


class Kto(Offline[KtoConfig]):
    _kl = 0.0
    """The present batch's KL estimate: the mean log-ratio of replies to prompts that are not theirs."""

    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        return self.config.beta * (sums - replies.ref_sums)

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        config = self.config
        weights = torch.where(replies.good, config.desirable_weight, config.undesirable_weight)
        losses = kto(self.scores(sums, replies), replies.good, config.beta * self._kl)
        return torch.sum(weights * losses) / len(whole.lengths)

    def measures(self, scores: Tensor, replies: Replies) -> Metrics:
        """There are no pairs here, so the accuracy is taken over every way to pair a good reply with a bad one."""
        good, bad = scores[replies.good], scores[~replies.good].sort().values
        beaten = (torch.searchsorted(bad, good) + torch.searchsorted(bad, good, right=True)) / 2
        means = {"accuracy": beaten / len(bad) if len(bad) else bad, "score/chosen": good, "score/rejected": bad}
        return {name: values.mean().item() for name, values in means.items() if len(values)} | {"kl": self._kl}

    def replies_of(self, groups: Sequence[Group], *, held_out: bool) -> Replies:
        trajectories = [[episode.trajectories[0] for episode in group.episodes] for group in groups]
        strangers = [
            [self._mismatched(of_group[0], trajectory) for trajectory in trajectories[index - 1]]
            for index, of_group in enumerate(trajectories)
        ]
        theirs = self.reference_logprobs(strangers, held_out=held_out)
        total = (self.learner.outputs(strangers, self.forward) - theirs).sum().item()
        self._kl = max(0.0, total / sum(map(len, strangers)))
        return super().replies_of(groups, held_out=held_out)

    def _mismatched(self, asking: Trajectory, replying: Trajectory) -> Trajectory:
        prompt = asking.tokens[: asking.actions[0]]
        limit = getattr(self.learner.policy.network.config.get_text_config(), "max_position_embeddings", None)
        tokens = prompt + replying.tokens[replying.actions[0] :][: limit and max(1, limit - len(prompt))]
        return Trajectory(tokens, tuple(range(len(prompt), len(tokens))), (), asking.images)


class RewardModel(Offline[RewardModelConfig]):
    """Scores a reply by a head on its last state. A reply has one action here, so `sums` is that score."""

    def __init__(self, learner: Learner, config: RewardModelConfig, head: ScalarHead) -> None:
        super().__init__(learner, config)
        self._head = head
        learner.add_parameters({"head.weight": head.weight}, config.head_lr)

    def forward(self, groups: Batch) -> Tensor:
        scores: Tensor = self._head(self.learner.policy.states(groups))
        return scores

    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        return sums

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        losses = bradley_terry(gaps_of(sums) - self.config.margin - replies.margins[0::2])
        return _mean_over_pairs(losses + self.config.centre_coef * (sums[0::2] + sums[1::2]).square(), whole)

    def state_dict(self) -> dict[str, Any]:
        return {"head": self._head.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._head.load_state_dict(state["head"])
