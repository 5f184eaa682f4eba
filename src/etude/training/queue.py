"""The batches that are sampled ahead of their steps, and the form in which a checkpoint holds them.

Every value here is immutable, so a reference to a queue is enough to undo a failed step.
"""

from dataclasses import dataclass
from typing import Any

from etude.chat.prompts import Prompt
from etude.data.saved_values import as_json, from_json
from etude.engines.interface import FORCED, Completion
from etude.types import Group, StopReason, Task


@dataclass(frozen=True)
class Reply:
    """Holds a reply as far as it has been written. A token's version is how many steps its weights had learned."""

    seed: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    entropy: float = 0.0
    stop: StopReason | None = None
    first_version: int = 0
    version_sum: int = 0
    """The sum of its tokens' versions."""
    routing: bytes = b""

    def as_completion(self) -> Completion:
        return Completion(0, 0, self.tokens, self.logprobs, self.entropy, self.stop, self.routing)

    def tokens_kept_in(self, later: Completion) -> int:
        """Returns how many of `later`'s tokens are this reply's, which is 0 if the engine wrote it afresh."""
        count = len(self.tokens)
        return count if (later.tokens[:count], later.logprobs[:count]) == (self.tokens, self.logprobs) else 0

    def continued(self, later: Completion, version: int) -> "Reply":
        """Returns the reply after weights of this version have written it as far as `later`."""
        kept = self.tokens_kept_in(later)
        first, total = (self.first_version, self.version_sum) if kept else (version, 0)
        total += version * sum(logprob != FORCED for logprob in later.logprobs[kept:])
        return Reply(self.seed, later.tokens, later.logprobs, later.entropy, later.stop, first, total, later.routing)


@dataclass(frozen=True)
class OpenGroup:
    """Holds a group in which some reply has yet to end."""

    task: Task
    replies: tuple[Reply, ...]
    prompt: Prompt | None = None
    """The task's rendering, which is kept from its first use and is not saved."""


@dataclass(frozen=True)
class FinishedGroup:
    """Holds a group whose episodes have all ended, and which has not been graded."""

    group: Group
    version_sum: int

    @classmethod
    def of(cls, group: Group) -> "FinishedGroup":
        """Wraps a group in which no episode spans an update."""
        return cls(group, sum(episode.policy_version * episode.action_count for episode in group.episodes))

    def total_lag(self, version: int) -> int:
        """Returns the sum, over the group's tokens, of the updates between drawing a token and `version`."""
        return version * sum(episode.action_count for episode in self.group.episodes) - self.version_sum


@dataclass(frozen=True)
class QueuedBatch:
    tasks: tuple[Task, ...]
    suspended: Any
    """What the task source needs to know when it observes this batch."""
    groups: tuple[OpenGroup | FinishedGroup, ...]

    @property
    def finished(self) -> bool:
        return all(isinstance(group, FinishedGroup) for group in self.groups)

    def to_json(self) -> str:
        groups = [
            {"replies": [vars(reply) for reply in group.replies]} if isinstance(group, OpenGroup) else vars(group)
            for group in self.groups
        ]
        return as_json({"tasks": self.tasks, "suspended": self.suspended, "groups": groups})

    @classmethod
    def from_json(cls, text: str) -> "QueuedBatch":
        saved = from_json(text)
        groups = tuple(
            OpenGroup(task, tuple(Reply(**reply) for reply in group["replies"]))
            if "replies" in group
            else FinishedGroup(**group)
            for task, group in zip(saved["tasks"], saved["groups"], strict=True)
        )
        return cls(saved["tasks"], saved["suspended"], groups)
