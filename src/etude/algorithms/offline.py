"""The base of the algorithms that learn from a file's replies. They take one update a step."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from etude.algorithms.reference import Reference
from etude.config.algorithm import OfflineConfig, WithReference
from etude.objectives.losses import reply_sums
from etude.optim.learner import Learner
from etude.optim.micro_batches import Batch, lying_in
from etude.types import Group, Metrics, UpdateResult

Settings = TypeVar("Settings", bound=OfflineConfig)


@dataclass(frozen=True)
class Replies:
    """Holds what is known of each reply, as [replies] tensors. In a pair, the chosen reply comes first."""

    lengths: Tensor
    good: Tensor
    margins: Tensor
    ref_sums: Tensor
    """The reference's log-prob of the whole reply, where there is a reference."""

    def __getitem__(self, some: slice) -> "Replies":
        return Replies(*(getattr(self, field.name)[some] for field in fields(self)))


@dataclass(frozen=True)
class OfflineBatch:
    groups: Sequence[Group]
    replies: Replies
    lengths: list[int]
    """The replies' lengths again, on the host."""


class Offline(Generic[Settings]):
    def __init__(self, learner: Learner, config: Settings) -> None:
        self.learner, self.config = learner, config
        self.reference = Reference(learner.policy, config.reference) if isinstance(config, WithReference) else None
        self._held_out: dict[tuple[tuple[int, ...], ...], Tensor] = {}

    def scores(self, sums: Tensor, replies: Replies) -> Tensor:
        """Returns how much the model likes each reply. `sums` is [replies]: the sum of each reply's log-probs."""
        raise NotImplementedError

    def loss(self, sums: Tensor, replies: Replies, whole: Replies) -> Tensor:
        """Returns the share of the loss over the `whole` batch that comes from `replies`, which are whole groups."""
        raise NotImplementedError

    def measures(self, scores: Tensor, replies: Replies) -> Metrics:
        """Returns the accuracy and the mean scores of pairs. A tie counts as half right."""
        gaps = gaps_of(scores)
        means = {"accuracy": (gaps.sign() + 1) / 2, "score/chosen": scores[0::2], "score/rejected": scores[1::2]}
        return {name: values.mean().item() for name, values in means.items()}

    def forward(self, groups: Batch) -> Tensor:
        """Returns the log-prob of each reply token, as [tokens]."""
        return self.learner.policy.logprobs(groups, temperature=1.0)

    def reference_logprobs(self, batch: Batch, *, held_out: bool) -> Tensor:
        """Returns the reference's log-probs, as [tokens]. One that never moves reads the held-out rows only once."""
        assert self.reference is not None
        key = tuple(trajectory.tokens for group in batch for trajectory in group)
        if held_out and key in self._held_out:
            return self._held_out[key]
        with self.reference.in_place_of_policy():
            logprobs = self.learner.outputs(batch, self.forward)
        if held_out and self.reference.is_fixed:
            self._held_out[key] = logprobs
        return logprobs

    def advantages(self, groups: Sequence[Group], *, held_out: bool = False) -> OfflineBatch:
        """Runs the reference, if there is one. A reply's label takes the place of an advantage."""
        lengths = [episode.action_count for group in groups for episode in group.episodes]
        return OfflineBatch(groups, self.replies_of(groups, held_out=held_out), lengths)

    def update(self, advantages: OfflineBatch, step: int) -> UpdateResult:
        with self.learner.tuner.dropping(step):
            outputs = self.learner.backward(_batch(advantages.groups), partial(self._loss, advantages), self.forward)
        result, norm = self._result(advantages, outputs), self.learner.step()
        if self.reference:
            self.reference.end_step(step)
        return UpdateResult(result.advantages, {} if norm is None else result.metrics | {"grad_norm": norm})

    def assess(self, groups: Sequence[Group]) -> UpdateResult:
        """Returns the scores and metrics that an update would give on the run's held-out rows, without taking one."""
        return self._result(self.advantages(groups, held_out=True), self.learner.outputs(_batch(groups), self.forward))

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self.reference and self.reference.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.reference:
            self.reference.load_state_dict(state["reference"])

    def replies_of(self, groups: Sequence[Group], *, held_out: bool) -> Replies:
        episodes = [episode for group in groups for episode in group.episodes]
        known = [(e.action_count, bool(e.reward), e.scores.get("margin", 0.0), 0.0) for e in episodes]
        lengths, good, margins, ref_sums = torch.tensor(known, device=self.learner.policy.backend.device).T
        if self.reference:
            ref_sums = reply_sums(self.reference_logprobs(_batch(groups), held_out=held_out), lengths.long().tolist())
        return Replies(lengths.long(), good.bool(), margins, ref_sums)

    def _loss(self, batch: OfflineBatch, outputs: Tensor, part: slice) -> Tensor:
        """Returns the share of the batch's loss that comes from the tokens in `part`, given their outputs."""
        some = lying_in(part, batch.lengths)
        return self.loss(reply_sums(outputs, batch.lengths[some]), batch.replies[some], batch.replies)

    def _result(self, batch: OfflineBatch, outputs: Tensor) -> UpdateResult:
        scores = self.scores(reply_sums(outputs, batch.lengths), batch.replies)
        each, loss = iter(scores.tolist()), self._loss(batch, outputs, slice(0, len(outputs))).item()
        by_group = [list(islice(each, len(group.episodes))) for group in batch.groups]
        return UpdateResult(by_group, {"loss": loss} | self.measures(scores, batch.replies))


def gaps_of(scores: Tensor) -> Tensor:
    return scores[0::2] - scores[1::2]


def _batch(groups: Sequence[Group]) -> Batch:
    return [[trajectory for episode in group.episodes for trajectory in episode.trajectories] for group in groups]
