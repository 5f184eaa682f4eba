"""Defines the values that pass between the grader and the runners of rewards. Workers import nothing heavier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from etude.types import RawCompletion, StopReason, Task


@dataclass(frozen=True)
class RewardSpec:
    """Holds a reward's settings, under a name that is unique in the run."""

    name: str
    source: str | Callable[..., Any]
    kwargs: Mapping[str, Any]
    """Its secrets stay `Secret`s until the reward is loaded, so that a worker knows what to hide in its messages."""
    convention: str
    concurrency: int | None
    as_messages: bool
    declared_type: str | None
    """This is the `REWARD_TYPE` of the callable's module, which pickling the callable would lose."""


@dataclass(frozen=True)
class Style:
    """Describes how a reward is called, which is known once it has loaded."""

    convention: str
    batched: bool
    is_async: bool
    parameters: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sample:
    """Holds everything that a reward may know about one episode."""

    task: Task
    reply: str
    token_ids: Sequence[int]
    stop: StopReason
    group: int
    seed: int
    raw: RawCompletion | None = None
    turn_ids: Sequence[Sequence[int]] = ()
    """With tools or an environment, this holds `token_ids` turn by turn."""

    @property
    def ends_on_call(self) -> bool:
        """True if the episode ran out of turns or tokens while it was still calling tools."""
        last = self.raw.messages[-1] if self.turn_ids and self.raw and self.raw.messages else {}
        # Without an environment, only a call leads to another turn, even if it is malformed.
        return bool(last.get("tool_calls")) or (self.stop == "max_turns" and self.task.extra.get("env_reward") is None)


@dataclass(frozen=True)
class Progress:
    steps_done: int = 0
    total_steps: int | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """Describes one call of one reward. It has a single sample, unless the reward is batched."""

    reward: str
    samples: Sequence[Sample]
    progress: Progress
    timeout: float


@dataclass(frozen=True)
class Verdict:
    """Holds one reward's result for one sample. If it has neither a score nor an error, the reward abstained."""

    score: float | None = None
    details: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Failure:
    """Records that a whole call raised, crashed or timed out."""

    error: str
    timed_out: bool = False

    @classmethod
    def of_timeout(cls, call: Call) -> "Failure":
        advice = "If it is only slow, raise the reward's timeout."
        return cls(f"The call timed out after {call.timeout:g} s. {advice}", timed_out=True)

    @property
    def verdict(self) -> Verdict:
        return Verdict(error=self.error, timed_out=self.timed_out)


Outcome = list[Verdict] | Failure
Report = Callable[[int, Outcome | None], None]
"""A report is called with a call's index: with None as the call starts, and with its outcome as it ends."""


class Runner(Protocol):
    """Runs reward calls, in this process or in others."""

    styles: dict[str, Style]

    def run(self, calls: Sequence[Call]) -> list[Outcome]: ...

    def close(self) -> None: ...
