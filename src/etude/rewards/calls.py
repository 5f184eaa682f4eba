"""The values that pass between the grader and whatever runs a reward. Workers import nothing heavier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from etude.types import StopReason, Task


@dataclass(frozen=True)
class RewardSpec:
    """A reward's settings, under a name that no other reward of the run has."""

    name: str
    source: str | Callable[..., Any]
    kwargs: Mapping[str, Any]
    convention: str
    concurrency: int | None
    as_messages: bool
    declared_type: str | None
    """The `REWARD_TYPE` beside a callable, which pickling would leave behind."""


@dataclass(frozen=True)
class Style:
    """How a reward is called, which is known once it has loaded."""

    convention: str
    batched: bool
    is_async: bool


@dataclass(frozen=True)
class Sample:
    """What a reward may know about one episode."""

    task: Task
    reply: str
    token_ids: Sequence[int]
    stop: StopReason
    group: int
    seed: int


@dataclass(frozen=True)
class Progress:
    steps_done: int = 0
    total_steps: int | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """One call of one reward: on a single sample, unless its style is batched."""

    reward: str
    samples: Sequence[Sample]
    progress: Progress
    timeout: float


@dataclass(frozen=True)
class Verdict:
    """One reward's word on one sample. With neither a score nor an error, it abstained."""

    score: float | None = None
    details: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Failure:
    """A whole call that raised, crashed or ran out of time."""

    error: str

    @classmethod
    def timed_out(cls, call: Call) -> "Failure":
        return cls(f"The call timed out after {call.timeout:g} s. If it is only slow, raise the reward's timeout.")


Outcome = list[Verdict] | Failure


class Runner(Protocol):
    """Runs calls, here or in other processes."""

    styles: dict[str, Style]

    def run(self, calls: Sequence[Call]) -> list[Outcome]: ...

    def close(self) -> None: ...
