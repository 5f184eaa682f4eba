"""The values that pass between the layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from etude.images.image_ref import ImageRef

Message: TypeAlias = dict[str, Any]
Metrics: TypeAlias = dict[str, float]
StopReason: TypeAlias = Literal["eos", "stop_string", "length", "done", "max_turns", "max_tokens", "error"]
CUT_OFF: tuple[StopReason, ...] = ("length", "max_tokens")
ReplyForm: TypeAlias = Literal["reply", "pair", "verdict"]
"""What an offline algorithm needs in a row: a reply, a chosen and a rejected one, or any that are judged."""


def reaches(reward: float, mark: float) -> bool:
    return reward >= mark - 1e-9  # a weighted sum such as 0.7 + 0.2 + 0.1 falls just short of 1


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@dataclass(frozen=True)
class Task:
    """One thing to try: a prompt, and what a reward needs to judge a reply to it."""

    prompt: str | list[Message]
    answer: str | None = None
    images: Sequence[Any] = ()
    """PIL images, for a reward. `<image>` marks their places in the prompt, and without a mark they go first."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns, apart from the prompt."""
    id: str = ""
    origin: str = ""
    """The file or generator that the task came from."""


@dataclass(frozen=True)
class Trajectory:
    """Token ids exactly as the model saw them. They are never decoded and encoded again."""

    tokens: tuple[int, ...]
    actions: tuple[int, ...]
    """Rising indices into `tokens` of those that the policy chose. Never 0."""
    sampler_logprobs: tuple[float, ...]
    """One per action."""
    images: tuple["ImageRef", ...] = ()
    """Those that the placeholders among `tokens` stand for, in order."""


@dataclass(frozen=True)
class Episode:
    """One attempt at a task."""

    trajectories: tuple[Trajectory, ...]
    messages: tuple[Message, ...]
    reply: str
    """The last turn's."""
    stop: StopReason
    policy_version: int
    """How many steps the policy had learned when it drew the episode's first token."""
    entropy: float = 0.0
    """Of the sampled distribution, in nats, summed over the actions."""
    reward: float | None = None
    """None where the reward abstained or failed: the episode then teaches nothing."""
    scores: Mapping[str, float] = field(default_factory=dict)
    env_reward: float | None = None
    """The sum of what its environment gave."""
    events: Mapping[str, int] = field(default_factory=dict)
    """With tools or an environment: how many `turns` it had, and how many calls and faults of each kind."""

    @property
    def cut_off(self) -> bool:
        return self.stop in CUT_OFF

    @property
    def action_count(self) -> int:
        return sum(len(trajectory.actions) for trajectory in self.trajectories)


@dataclass(frozen=True)
class Group:
    """A task and the attempts at it. They share a prompt, which is computed once."""

    task: Task
    episodes: tuple[Episode, ...]
    greedy: Episode | None = None
    """A greedy attempt, for an algorithm that takes its reward as the baseline. It is not learned from."""

    @property
    def informative(self) -> bool:
        return len({episode.reward for episode in self.episodes} - {None}) > 1

    def solve_rate(self, solved_at: float = 1.0) -> float | None:
        """The share of the rewards that reach `solved_at`. None if there are none."""
        rewards = [episode.reward for episode in self.episodes if episode.reward is not None]
        return sum(reaches(reward, solved_at) for reward in rewards) / len(rewards) if rewards else None


@dataclass(frozen=True)
class RolloutBatch:
    """What a source of tasks adds to a step's groups, or all that a step has collected."""

    to_learn_from: Sequence[Group] = ()
    """With their rewards."""
    to_log: Sequence[Group] = ()
    """The same, but not to be trained on."""
    new_tasks: Sequence[Task] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class UpdateResult:
    """What an algorithm made of a step's groups."""

    advantages: Sequence[Sequence[float]]
    """By group, then by episode. Offline, the model's score for each reply."""
    metrics: Metrics


class Stateful(Protocol):
    """Part of a checkpoint. State is a tree of dictionaries and lists over JSON values and tensors."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Listener(Protocol):
    """Hears each line of metrics: a tracker, or the display."""

    def log(self, line: Metrics) -> None: ...

    def close(self) -> None: ...


class TaskSource(Stateful, Protocol):
    """Chooses what is played next, and hears how it went."""

    def take(self, count: int) -> list[Task]: ...

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        """Hears how the current batch went, which is the one that was last taken or resumed."""

    def suspend_batch(self) -> Any:
        """Returns what `observe` needs to know of the current batch, so that others can be taken before it is observed.

        The caller keeps the value, and may save it with `as_json`. The source's own state holds none of it.
        """

    def resume_batch(self, suspended: Any, /) -> None:
        """Makes a suspended batch the current one again."""


class Algorithm(Stateful, Protocol):
    """Defines the loss, and takes a step's updates."""

    def learn(self, groups: Sequence[Group], step: int) -> UpdateResult: ...
