"""Reads and filters a run's logged episodes and tasks."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from statistics import fmean
from typing import Any, TypeAlias

from etude.runs.files import by_step, step_name
from etude.runs.folder import comparable_lines, held_out_log
from etude.types import CUT_OFF, Message
from etude.ui.seen_run import SeenRun
from etude.ui.turns import Piece, as_text, pieces_of
from etude.ui.views import matcher

Record: TypeAlias = dict[str, Any]

_MOST_FOLLOWED = 24


@dataclass
class SeenGroup:
    episodes: list[Record]
    has_reward: bool = True
    has_teacher: bool = False
    tools: Collection[str] = ()
    at_start: float | None = None
    """A validation task's `measure` at the first evaluation that had the same version of the reward."""

    @property
    def task(self) -> Record:
        return self.episodes[0]

    @property
    def prompt(self) -> list[Piece]:
        return task_pieces(self.task)

    @cached_property
    def rewards(self) -> list[float]:
        return [reward for episode in self.episodes if isinstance(reward := episode.get("reward"), int | float)]

    @property
    def measure_name(self) -> str:
        if self.has_reward:
            return "reward" if len(self.episodes) == 1 else "mean reward"
        if self.has_teacher:
            return "KL from the teacher"
        return "loss" if not self.rewards else "margin" if len(set(self.rewards)) > 1 else "score"

    @cached_property
    def measure(self) -> float | None:
        """The mean reward. With none, it is a loss or a KL, a pair's margin, or a lone good or bad reply's score."""
        if self.has_reward:
            return fmean(self.rewards) if self.rewards else None
        scored = [one for one in self.episodes if isinstance(one.get("advantage"), int | float)]
        good, bad = ([one["advantage"] for one in scored if (one.get("reward") != 0) == side] for side in (True, False))
        if good and bad:
            return fmean(good) - fmean(bad)
        return (1 if self.rewards else -1) * fmean(good + bad) if scored else None

    @property
    def gain(self) -> float:
        """How much better the task is than at the start. A loss, and a bad reply's score, are better when lower."""
        if self.measure is None or self.at_start is None:
            return 0.0
        return (self.measure - self.at_start) * (-1 if not (self.has_reward or any(self.rewards)) else 1)

    @property
    def replies(self) -> list[tuple[Record, int]]:
        """The distinct episodes, best first, each with the number of times that it occurs."""
        counts = Counter(map(json.dumps, self.episodes))
        distinct = [(json.loads(text), count) for text, count in counts.items()]
        return sorted(distinct, key=lambda pair: (pair[0].get("reward") is None, -(pair[0].get("reward") or 0)))

    def turns(self, episode: Record) -> list[Piece]:
        """Returns the pieces of the episode's messages that follow the prompt."""
        reply = episode.get("reply", "")
        if "messages" not in episode:
            return pieces_of([{"role": "assistant", "content": reply}], self.tools)
        messages: list[Message] = episode["messages"]
        prompt = _as_messages(self.task.get("prompt"))
        asked = [*(one for one in messages[:1] if one.get("role") == "system" and one not in prompt), *prompt]
        pieces = pieces_of(messages[len(asked) :] if messages[: len(asked)] == asked else messages, self.tools)
        is_shown = not reply or any(one.get("content") == reply for one in messages)
        return pieces if is_shown else [*pieces, Piece("said", "final answer", as_text(reply))]

    def mentions(self, search: str) -> bool:
        replies = (piece for episode in self.episodes for piece in self.turns(episode))
        return _found(search, self.prompt) or _found(search, replies)


FILTERS: dict[str, Callable[[SeenGroup], bool]] = {
    "All": lambda group: True,
    "Unequal rewards": lambda group: len(set(group.rewards)) > 1,
    "Equal rewards": lambda group: len(set(group.rewards)) == 1,
    "Some reward above 0": lambda group: any(reward > 0 for reward in group.rewards),
    "No reward above 0": lambda group: not any(reward > 0 for reward in group.rewards),
    "Better than at the start": lambda group: group.gain > 0,
    "Worse than at the start": lambda group: group.gain < 0,
    "Cut off": lambda group: any(episode.get("stop") in CUT_OFF for episode in group.episodes),
    "Not scored": lambda group: len(group.rewards) < len(group.episodes),
    "With an error": lambda group: any(one.get("failed") or one.get("stop") == "error" for one in group.episodes),
}


def filters_for(log: str, has_reward: bool) -> list[str]:
    changes = [name for name in FILTERS if name.endswith("at the start")]
    if not has_reward or log == "tasks":
        return ["All", *(changes if log == "validation" else [])]
    return [name for name in FILTERS if name not in (changes if log == "episodes" else list(FILTERS)[1:3])]


def logged_steps(run: SeenRun, log: str) -> list[int]:
    return list(by_step(run.file(log), ".jsonl"))


def groups(run: SeenRun, log: str, step: int) -> list[SeenGroup]:
    by_index: dict[Any, list[Record]] = {}
    for record in records(run, log, step):
        by_index.setdefault(record.get("group"), []).append(record)
    return [SeenGroup(own, run.has_reward, run.has_teacher, run.tools) for own in by_index.values()]


def chosen_groups(run: SeenRun, log: str, step: int, only: str, search: str) -> tuple[list[SeenGroup], int]:
    """Returns the step's groups that match the filter and the search, and the number of groups before filtering."""
    found = groups(run, log, step)
    if log == "validation":
        at_start = {group.task.get("task_id"): group.measure for group in _baseline_of(run, step)}
        for group in found:
            group.at_start = at_start.get(group.task.get("task_id"))
    return [group for group in found if FILTERS[only](group) and (not search or group.mentions(search))], len(found)


def _baseline_of(run: SeenRun, step: int) -> list[SeenGroup]:
    """Returns the groups of the first evaluation with the same reward as `step`, if that was an earlier one."""
    lines = comparable_lines([line for line in run.evaluations if line["step"] <= step])
    first = next((line for line in lines if "val/reward" in line or "val/loss" in line), None)
    return groups(run, held_out_log(first), int(first["step"])) if first and first["step"] != step else []


def follow(run: SeenRun, task_id: str) -> list[tuple[int, SeenGroup]]:
    """Returns one validation task's group at each evaluation, or at evenly spaced ones if there are many."""
    steps = logged_steps(run, "validation")
    if len(steps) > _MOST_FOLLOWED:
        steps = [steps[index * (len(steps) - 1) // (_MOST_FOLLOWED - 1)] for index in range(_MOST_FOLLOWED)]
    found = ((step, group) for step in steps for group in groups(run, "validation", step))
    return [(step, group) for step, group in found if group.task.get("task_id") == task_id]


def made_tasks(run: SeenRun, until: int, search: str) -> Iterator[tuple[int, Record]]:
    """Yields each generated task that matches the search, with its step, from step `until` backwards."""
    for step in reversed([step for step in logged_steps(run, "tasks") if step <= until]):
        yield from (
            (step, row) for row in records(run, "tasks", step) if not search or _found(search, task_pieces(row))
        )


def shared_messages(run: SeenRun) -> list[Message]:
    """Returns the messages that the tasks of the latest step all begin with, such as a worked example."""
    latest = (record for step in logged_steps(run, "episodes")[-1:] for record in records(run, "episodes", step))
    prompts = {
        json.dumps(one.get("prompt")): _as_messages(one.get("prompt")) for one in latest if not one.get("images")
    }
    turns = zip(*(prompt[:-1] for prompt in prompts.values()), strict=False) if len(prompts) > 1 else ()
    shared = [alike[0] for alike in takewhile(lambda alike: all(one == alike[0] for one in alike), turns)]
    is_text = all(isinstance(message.get("content"), str) for message in shared)
    return shared if shared and is_text and shared[-1].get("role") in ("system", "assistant") else []


def task_pieces(record: Record) -> list[Piece]:
    """Returns the pieces of a task's prompt, and then its answer if it has one."""
    answer = [] if record.get("answer") is None else [Piece("said", "answer", as_text(record["answer"]))]
    return [*pieces_of(_as_messages(record.get("prompt"))), *answer]


def records(run: SeenRun, log: str, step: int) -> Iterator[Record]:
    with suppress(FileNotFoundError):  # a resume may have just removed the file
        for line in run.file(f"{log}/{step_name(step)}.jsonl").read_bytes().splitlines():
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def _as_messages(prompt: Any) -> list[Message]:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] if prompt else []


def _found(search: str, pieces: Iterable[Piece]) -> bool:
    return any(matcher(search).search(piece.text) for piece in pieces)
