"""Puts a text that the student never saw into the prompts of its trajectories, for a teacher to read."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from etude.chat.prompts import Prompt, PromptRenderer
from etude.errors import RunError
from etude.types import Group, Task, Trajectory, as_messages


@dataclass(frozen=True)
class TeacherPrompts:
    renderer: PromptRenderer
    template: str
    """The last user message as the teacher sees it, with `{column}` and `{prompt}` to fill in."""
    hint_of: Callable[[Task], str | None]
    """Returns the text that only the teacher is shown, if the task has one."""

    def render(self, task: Task) -> Prompt:
        """Returns the task's prompt as the teacher sees it."""
        messages = list(as_messages(task.prompt))
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users or (hint := self.hint_of(task)) is None:
            return self.renderer.render(task)
        parts = {"{column}": hint, "{prompt}": messages[users[-1]]["content"]}
        content = re.sub(r"\{column\}|\{prompt\}", lambda place: parts[place[0]], self.template)
        messages[users[-1]] = messages[users[-1]] | {"content": content}
        return self.renderer.render_whole(replace(task, prompt=content if isinstance(task.prompt, str) else messages))

    def trajectories(self, group: Group) -> list[Trajectory]:
        """Returns the group's trajectories with the teacher's prompt in place of the student's. No action changes."""
        own = [trajectory for episode in group.episodes for trajectory in episode.trajectories if trajectory.actions]
        if self.hint_of(group.task) is None:
            return own
        students, teachers = self.renderer.render(group.task).tokens, self.render(group.task).tokens
        # The end that both share is left alone, since a template may write it otherwise once later turns follow.
        shared = len(os.path.commonprefix([students[::-1], teachers[::-1]]))  # noqa: RUF071 (these are not paths)
        old, new = students[: len(students) - shared], teachers[: len(teachers) - shared]
        if any(trajectory.tokens[: len(old)] != old for trajectory in own):
            raise RunError(
                f"{group.task.id}: the chat template rewrites the first prompt in later turns, so "
                "algorithm.teacher.column has no place in it. Remove that setting."
            )
        shift = len(new) - len(old)
        return [
            replace(one, tokens=new + one.tokens[len(old) :], actions=tuple(at + shift for at in one.actions))
            for one in own
        ]
