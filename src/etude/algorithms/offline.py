"""What the algorithms that learn from a file's replies have in common: one update a step, from each reply's sum."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from etude.algorithms.reference import Reference
from etude.config.algorithm import OfflineConfig, WithReference
from etude.objectives.losses import reply_sums
from etude.optim.learner import Learner, Loss
from etude.optim.micro_batches import Batch, lying_in
from etude.types import Group, Metrics, UpdateResult

Settings = TypeVar("Settings", bound=OfflineConfig)


@dataclass(frozen=True)
class Replies:
    """A number for each reply. In a pair the chosen one comes first."""

    lengths: Tensor
    good: Tensor
    margins: Tensor
    ref_sums: Tensor
    """The reference's log-prob of the whole reply, where there is a reference."""

    def __getitem__(self, some: slice) -> "Replies":
        return Replies(*(getattr(self, field.name)[some] for field in fields(self)))


class Offline(Generic[Settings]):
    def __init__(self, learner: Learner, config: Settings) -> None:
        self.learner, self.config = learner, config
        self.reference = Reference(learner.policy, config.reference) if isinstance(config, WithReference) else None

    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        """How much the model likes each reply."""
        raise NotImplementedError

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        """Some whole groups' share of the loss over `whole`."""
        raise NotImplementedError

    def measures(self, scores: Tensor, replies: Replies) -> Metrics:
        """For pairs. A tie counts half."""
        gaps = gaps_of(scores)
        means = {"accuracy": (gaps.sign() + 1) / 2, "score/chosen": scores[0::2], "score/rejected": scores[1::2]}
        return {name: values.mean().item() for name, values in means.items()}

    def read(self, groups: Batch) -> Tensor:
        return self.learner.policy.logprobs(groups, temperature=1.0)

    def learn(self, groups: Sequence[Group], step: int) -> UpdateResult:
        replies, loss = self._objective(groups)
        with self.learner.tuner.dropping(step):
            outputs = self.learner.backward(_batch(groups), loss, self.read)
        result, norm = self._result(groups, replies, loss, outputs), self.learner.step()
        if self.reference:
            self.reference.end_step(step)
        return UpdateResult(result.advantages, {} if norm is None else result.metrics | {"grad_norm": norm})

    def assess(self, groups: Sequence[Group]) -> UpdateResult:
        """The same numbers, with no update."""
        return self._result(groups, *self._objective(groups), self.learner.outputs(_batch(groups), self.read))

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self.reference and self.reference.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.reference:
            self.reference.load_state_dict(state["reference"])

    def replies_of(self, groups: Sequence[Group]) -> Replies:
        episodes = [episode for group in groups for episode in group.episodes]
        known = [(e.action_count, bool(e.reward), e.scores.get("margin", 0.0), 0.0) for e in episodes]
        lengths, good, margins, ref_sums = torch.tensor(known, device=self.learner.policy.backend.device).T
        if self.reference:
            with self.reference.in_place_of_policy():
                ref_sums = reply_sums(self.learner.outputs(_batch(groups), self.read), lengths.long().tolist())
        return Replies(lengths.long(), good.bool(), margins, ref_sums)

    def _objective(self, groups: Sequence[Group]) -> tuple[Replies, Loss]:
        replies = self.replies_of(groups)
        lengths = replies.lengths.tolist()

        def loss(outputs: Tensor, part: slice) -> Tensor:
            some = lying_in(part, lengths)
            return self.loss(reply_sums(outputs, lengths[some]), replies[some], replies)

        return replies, loss

    def _result(self, groups: Sequence[Group], replies: Replies, loss: Loss, outputs: Tensor) -> UpdateResult:
        scores = self.scores(reply_sums(outputs, replies.lengths.tolist()), replies)
        each = iter(scores.tolist())
        metrics = {"loss": loss(outputs, slice(0, len(outputs))).item()} | self.measures(scores, replies)
        return UpdateResult([list(islice(each, len(group.episodes))) for group in groups], metrics)


def gaps_of(scores: Tensor) -> Tensor:
    return scores[0::2] - scores[1::2]


def _batch(groups: Sequence[Group]) -> Batch:
    return [[path for episode in group.episodes for path in episode.trajectories] for group in groups]
