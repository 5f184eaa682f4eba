"""Tells the user's callbacks of each step and evaluation, and lets them stop the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.errors import UserError
from etude.types import Metrics


@dataclass(frozen=True)
class Event:
    """Describes a step or an evaluation that has just finished."""

    step: int
    metrics: Metrics
    """The step's line of metrics.jsonl."""
    dir: Path
    """The run folder."""
    stop: Callable[[], None] = field(repr=False)
    """Calling this saves the step and ends the run, which can then be resumed."""


class Callback:
    """The base class of callbacks. Override either method, or both."""

    def on_step(self, event: Event) -> None:
        """Is called after each training step, and its evaluation if it has one."""

    def on_evaluation(self, event: Event) -> None:
        """Is called after each evaluation, including the one at step 0."""


class Callbacks:
    """Listens to a run's metrics for the user's callbacks. A plain function among them hears every line."""

    def __init__(self, callbacks: Sequence[Callback | Callable[[Event], object]] = ()) -> None:
        self._callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
        for one in self._callbacks:
            if isinstance(one, type) or not (isinstance(one, Callback) or callable(one)):
                name = f"the class {one.__name__}" if isinstance(one, type) else f"a {type(one).__name__}"
                raise UserError(f"callbacks takes functions and instances of etude.Callback, and was given {name}.")
        self._failure: Exception | None = None

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Callbacks, ()  # only rank 0 calls them, so the other processes are sent none

    def attach(self, folder: Path, stop: Callable[[], None]) -> None:
        self._folder, self._stop = folder, stop

    def log(self, line: Metrics) -> None:
        """A callback that raises stops the run, which is saved before `raise_failure` passes the error on."""
        try:
            for one in self._callbacks:
                event = Event(int(line["step"]), dict(line), self._folder, self._stop)
                if not isinstance(one, Callback):
                    one(event)  # type: ignore[operator]
                    continue
                if event.step:
                    one.on_step(event)
                if "time/eval" in line:
                    one.on_evaluation(event)
        except Exception as error:
            self._failure = error
            self._stop()

    def close(self) -> None:
        """Does nothing, since there is nothing to close."""

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
