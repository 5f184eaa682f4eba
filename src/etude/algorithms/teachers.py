"""A teacher scores the student's tokens, with a model in this process or on a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from etude.chat.teacher_prompts import TeacherPrompts
from etude.errors import RunError
from etude.optim.micro_batches import Batch
from etude.types import Group


@dataclass(frozen=True)
class Teacher:
    score: Callable[[Batch], Tensor]
    """Returns the teacher's log-prob of every action, in order, as [tokens]. Every rank must call it."""
    prompts: TeacherPrompts
    fingerprint: str | None = None
    """A fingerprint of the teacher's weights. It is None for a server, whose weights cannot be seen."""
    takes_images: bool = False
    most_tokens: int | None = None
    """The longest sequence that the teacher can read, if it has a hard limit that is known."""

    def logprobs(self, groups: Sequence[Group]) -> Tensor:
        """Returns the teacher's log-prob of every action of the groups, in order, as [tokens] on the CPU."""
        batch = []
        for group in groups:
            shown = self.prompts.trajectories(group)
            if any(trajectory.images for trajectory in shown) and not self.takes_images:
                raise RunError(f"{group.task.id}: the task has images, and this teacher can be shown only text.")
            longest = max((trajectory.actions[-1] for trajectory in shown), default=0)
            if self.most_tokens and longest > self.most_tokens:
                raise RunError(
                    f"{group.task.id}: the teacher would have to read {longest:,} tokens, and it has "
                    f"{self.most_tokens:,} positions. Shorten the row, or lower rollout.max_new_tokens."
                )
            batch += [shown] if shown else []
        return self.score(batch).cpu()
