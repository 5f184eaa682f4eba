"""Gives each episode its reward."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress, groupby, islice
from typing import Any, Self

from etude.config.reward import RewardConfig
from etude.distributed.ranks import ALONE, Ranks
from etude.rewards.calls import Progress, Sample, Verdict
from etude.rewards.failures import part_metrics, with_failure_rewards
from etude.rewards.monitor import Monitor
from etude.rewards.probe import probe
from etude.rewards.reward_set import RESERVED_NAMES, RewardSet
from etude.system.seeds import derive_seed
from etude.types import Episode, Group, Metrics, Task


class Grader:
    """Loads the rewards as it is built, so that a mistake in one is a `UserError` before any weights load.

    `total_steps` is only passed on, as `trainer_state.max_steps`, to rewards that follow a schedule.
    """

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        seed: int,
        *,
        total_steps: int | None = None,
        ranks: Ranks = ALONE,
        has_agent: bool = False,
    ) -> None:
        """With an agent, a number that it returns is its episode's whole reward, unless `env` is among the rewards."""
        self._agent_decides = has_agent and all(reward.path != "env" for reward in rewards)
        self._seed, self._total_steps, self._ranks = seed, total_steps, ranks
        self._reward_set = RewardSet(rewards, seed)
        self._monitor = Monitor()
        self.floor = 0.0
        """A reply without a reward counts as this in every mean. It is the lowest reward so far, and at most 0."""

    def grade(
        self, groups: Sequence[Group], step: int, *, validation: bool = False, first: int = 0
    ) -> tuple[list[Group], Metrics]:
        """Returns the groups with `reward` and `scores` filled in, and their metrics. Raises `RunError` if errors
        persist.

        Training step 1 is graded before the first update, and validation at step 1 after it. Seeds go by an episode's
        place in its step, counted from `first`.
        """
        episodes = [(index, group.task, episode) for index, group in enumerate(groups) for episode in group.episodes]
        samples = [
            Sample(
                task=_with_transcript(task, episode),
                reply=episode.reply,
                token_ids=[turn.tokens[action] for turn in episode.trajectories for action in turn.actions],
                stop=episode.stop,
                group=index,
                seed=derive_seed(self._seed, step, validation, position),
                raw=episode.raw,
                turn_ids=_turn_ids(episode) if episode.events else (),
            )
            for position, (index, task, episode) in enumerate(episodes, first)
        ]
        given = [episode.env_reward if self._agent_decides else None for _, _, episode in episodes]
        is_judged = [
            reward is None and not (one.stop == "error" and (self._agent_decides or not one.token_ids))
            for one, reward in zip(samples, given, strict=True)
        ]
        judged = iter(
            self._judge(
                list(compress(samples, is_judged)),
                Progress(step if validation else max(step - 1, 0), self._total_steps),
            )
        )
        rows = [next(judged) if is_wanted else {} for is_wanted in is_judged]
        errors = [{name: verdict.error for name, verdict in row.items() if verdict.error is not None} for row in rows]
        scores = [{} if one.stop == "error" else _scores(row) for one, row in zip(samples, rows, strict=True)]
        if any(is_judged):
            self._monitor.record_errors(errors, "validation" if validation else "training")
            if not validation:
                self._monitor.record_scores(scores, list(self._reward_set.configs))

        scored = [
            replace(episode, reward=None, scores=by_part, failed=True)
            if by_reward or episode.stop == "error"
            else replace(episode, reward=self._reward_set.total(row) if own is None else own, scores=by_part)
            for (_, _, episode), row, by_part, by_reward, own in zip(episodes, rows, scores, errors, given, strict=True)
        ]
        graded = iter(with_failure_rewards(scored, rows, self._reward_set.weights))
        groups = [replace(group, episodes=tuple(next(graded) for _ in group.episodes)) for group in groups]
        rewards = (episode.counted_reward for group in groups for episode in group.episodes)
        self.floor = min([self.floor, *(reward for reward in rewards if reward is not None)])
        return groups, {"reward/errors": float(sum(map(bool, errors)))} | self.part_metrics(groups)

    def part_metrics(self, groups: Sequence[Group]) -> Metrics:
        """Returns the unweighted mean of each reward, and of each of its details, over graded groups."""
        return part_metrics(groups, self._reward_set.weights)

    @property
    def reads_task_answer(self) -> bool:
        """True if any reward is given the task, and so its `answer`. The others get the row's own columns."""
        return any(style.convention == "etude" for style in self._reward_set.styles.values())

    def _judge(self, samples: list[Sample], progress: Progress) -> list[dict[str, Verdict]]:
        """Scores the samples across all ranks.

        Each rank takes whole groups, since a reward may compare a group's replies.
        """
        groups = [list(members) for _, members in groupby(samples, key=lambda sample: sample.group)]
        sizes = list(map(len, groups))

        def judge_share() -> list[list[dict[str, Verdict]]]:
            share = self._ranks.own_share(sizes)
            local_samples = [sample for index in share for sample in groups[index]]
            rows = iter(self._reward_set.judge(local_samples, progress) if local_samples else ())
            return [list(islice(rows, sizes[index])) for index in share]

        return [row for rows in self._ranks.joined(sizes, judge_share) for row in rows]

    def probe(self, task: Task, solved_at: float | None = None) -> list[str]:
        """Returns lines that show the rewards for a right and a wrong answer to `task`. No error counter changes."""
        progress = Progress(0, self._total_steps or 1)
        return probe(self._reward_set, task, self._seed, progress, solved_at) if self._reward_set.configs else []

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.state_dict() | {"floor": self.floor}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self._monitor.load_state_dict(state)
        self.floor = state.get("floor", 0.0)

    def forget(self) -> None:
        """Forgets the scores and errors so far, which came from another reward."""
        self.load_state_dict({})

    def close(self) -> None:
        self._reward_set.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _with_transcript(task: Task, episode: Episode) -> Task:
    """Returns the task with a multi-turn episode's transcript and environment reward added as columns."""
    if not episode.events:
        return task
    return replace(task, extra={**task.extra, "transcript": list(episode.messages), "env_reward": episode.env_reward})


def _turn_ids(episode: Episode) -> list[list[int]]:
    """Returns the tokens that the policy chose, with a list for each turn."""
    return [
        [path.tokens[action] for _, action in run]
        for path in episode.trajectories
        for _, run in groupby(enumerate(path.actions), key=lambda pair: pair[1] - pair[0])
    ]


def _scores(verdicts: Mapping[str, Verdict]) -> dict[str, float]:
    """Maps each reward and each of its details to its unweighted score. A lone reward's details get no prefix."""
    scores = {}
    for name, verdict in verdicts.items():
        if verdict.score is not None:
            scores[name] = verdict.score
        for key, value in verdict.details.items():
            bare = len(verdicts) == 1 and key not in (name, *RESERVED_NAMES)
            scores[key if bare else f"{name}/{key}"] = value
    return scores
