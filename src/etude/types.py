"""The values and protocols that Etude's packages share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from etude.images.image_ref import ImageRef

Message: TypeAlias = dict[str, Any]
Metrics: TypeAlias = dict[str, float]
StopReason: TypeAlias = Literal["eos", "stop_string", "length", "done", "max_turns", "max_tokens", "error"]
CUT_OFF: tuple[StopReason, ...] = ("length", "max_tokens")
RowFormat: TypeAlias = Literal["reply", "pair", "unpaired"]
"""What an offline algorithm needs in a row: a reply, a chosen and a rejected one, or replies marked good or bad."""


def reaches(reward: float, mark: float) -> bool:
    """True if `reward` is at least `mark`, allowing for rounding."""
    return reward >= mark - 1e-9  # a weighted sum such as 0.7 + 0.2 + 0.1 falls just short of 1


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@dataclass(frozen=True)
class Task:
    """A prompt, and what a reward needs to judge a reply to it."""

    prompt: str | list[Message]
    answer: str | None = None
    images: Sequence[Any] = ()
    """The task's images, which a reward gets as PIL images.

    `<image>` marks their places in the prompt. Without a mark, they go first.
    """
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns, apart from the prompt."""
    id: str = ""
    origin: str = ""
    """The file or generator that the task came from."""


@dataclass(frozen=True)
class Trajectory:
    """One sequence of token ids, exactly as the model saw it. The ids are never decoded and encoded again."""

    tokens: tuple[int, ...]
    actions: tuple[int, ...]
    """The indices into `tokens` of the tokens that the policy chose, in rising order. 0 is never among them."""
    sampler_logprobs: tuple[float, ...]
    """The sampler's log-prob of each action."""
    images: tuple["ImageRef", ...] = ()
    """The images that the placeholders in `tokens` stand for, in order."""
    weights: tuple[float, ...] = ()
    """The weight of each action in SFT's loss. It is empty if they are all 1."""
    routing: bytes = field(default=b"", repr=False)
    """The experts that a mixture's sampler used at each position from the first on, as model/routing.py stores them."""


def joined_routing(earlier: bytes, later: bytes) -> bytes:
    """Joins two records of one growing sequence. Where both cover a position, the earlier is what sampled from it."""
    return earlier + later[len(earlier) :]


@dataclass(frozen=True)
class RawCompletion:
    """Holds all that follows an episode's prompt, in the forms that TRL, verl and EasyR1 give to their rewards."""

    text: str
    """The decoded tokens, without any prefill or special token."""
    tokens: tuple[int, ...] = ()
    """The ids of all turns and of what stands between them. It is empty for one turn, whose actions are the ids."""
    messages: tuple[Message, ...] = ()
    """The turns as TRL parses them. It is empty if that gives one message which holds `text`."""


@dataclass(frozen=True)
class Episode:
    """One attempt at a task."""

    trajectories: tuple[Trajectory, ...]
    messages: tuple[Message, ...]
    reply: str
    """The text of the model's last turn."""
    stop: StopReason
    policy_version: int
    """How many training steps the policy had taken when it sampled the episode's first token."""
    entropy: float = 0.0
    """The entropy of the sampling distribution, in nats, summed over the actions."""
    reward: float | None = None
    """The total reward, or None if the reward abstained or the episode `failed`."""
    scores: Mapping[str, float] = field(default_factory=dict)
    env_reward: float | None = None
    """The sum of the rewards that the environment gave."""
    events: Mapping[str, int] = field(default_factory=dict)
    """With tools or an environment, counts the episode's `turns`, and its tool calls and faults of each kind."""
    raw: RawCompletion | None = None
    """The completion as other libraries would decode it, or None if that is just `reply`."""
    failed: bool = False
    """True if a reward or the environment raised, crashed or timed out on this episode."""
    failure_reward: float | None = None
    """What a failed episode counts as, which is no more than any reward in its batch. None if the batch has none."""
    prompt: str | list[Message] | None = None
    """The prompt that the episode's environment began with, if that is not the prompt of its group's task."""
    tools: tuple[dict[str, Any], ...] = ()
    """The JSON schemas of the tools that an agent showed the model in its last call."""

    @property
    def counted_reward(self) -> float | None:
        """The reward that the episode is trained on. If it is None, the episode teaches nothing."""
        return self.failure_reward if self.failed else self.reward

    @property
    def cut_off(self) -> bool:
        return self.stop in CUT_OFF

    @property
    def action_count(self) -> int:
        """The number of tokens that the policy chose, over all turns."""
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
        """True if the episodes' rewards are not all equal."""
        return len({episode.counted_reward for episode in self.episodes} - {None}) > 1

    def solve_rate(self, solved_at: float = 1.0) -> float | None:
        """Returns the share of the episodes that reach `solved_at`, or None if the reward abstained on them all.

        A failed episode counts as unsolved.
        """
        rewards = [episode.reward for episode in self.episodes if episode.reward is not None]
        count = len(rewards) + sum(episode.failed for episode in self.episodes)
        return sum(reaches(reward, solved_at) for reward in rewards) / count if count else None


@dataclass(frozen=True)
class RolloutBatch:
    """Everything that a step has collected, or the part of it that one task source adds."""

    to_learn_from: Sequence[Group] = ()
    """The scored groups to train on."""
    to_log: Sequence[Group] = ()
    """Scored groups that are logged, but not trained on."""
    new_tasks: Sequence[Task] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class UpdateResult:
    """The result of an algorithm's updates on one step's groups."""

    advantages: Sequence[Sequence[float]]
    """The advantages, indexed by group and then by episode. Offline, these are the model's scores of the replies."""
    metrics: Metrics


class Stateful(Protocol):
    """An object that is saved in checkpoints. Its state is nested dictionaries and lists of JSON values and tensors."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Listener(Protocol):
    """Receives each line of metrics, as a tracker or the progress display does."""

    def log(self, line: Metrics) -> None: ...

    def close(self) -> None: ...


class TaskSource(Stateful, Protocol):
    """Chooses the tasks to roll out next, and is told their results."""

    def take(self, count: int) -> list[Task]: ...

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        """Receives the scored groups of the current batch, which is the one that was last taken or resumed."""

    def suspend_batch(self) -> Any:
        """Returns what `observe` needs to know of the current batch, so that others can be taken before it is observed.

        The caller keeps the value, and may save it with `as_json`. The source's own state holds none of it.
        """

    def resume_batch(self, suspended: Any, /) -> None:
        """Makes a suspended batch the current one again."""
