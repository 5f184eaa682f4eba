"""Runs rewards in worker processes, holds each call to its deadline, and replaces a worker that hangs or crashes."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle

from etude.errors import RunError, UserError
from etude.rewards.calls import Call, Failure, Outcome, RewardSpec, Style
from etude.rewards.loading import innermost
from etude.system.worker_process import WorkerProcess

_LOAD_TIMEOUT = 600.0
_POLL_INTERVAL = 0.05
_CANCEL_GRACE = 1.0
"""An async call is cancelled inside its worker. The worker is killed if it is still busy this many seconds later."""
_HOPELESS_AFTER = 8
"""Once a reward has lost this many workers without finishing a call, its other calls in the batch fail at once."""
_HOPELESS_TIMEOUTS = 3
"""This many timeouts are enough for a reward that has not finished a call in the whole run."""


class WorkerPool:
    def __init__(self, specs: Sequence[RewardSpec], seed: int) -> None:
        packed = {spec.name: _pack(spec) for spec in specs}
        self._slots = [_WorkerSlot(packed, seed)]
        self._proven: set[str] = set()
        try:
            self.styles = self._slots[0].start()
        except BaseException:
            self._slots[0].kill()
            raise
        self._widths = {spec.name: 1 if self.styles[spec.name].is_async else spec.concurrency or 1 for spec in specs}
        for index in range(1, max(self._widths.values())):
            self._slots.append(_WorkerSlot({name: packed[name] for name in packed if self._widths[name] > index}, seed))

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        # Calls are assigned to workers in advance, so that the worker state that a call sees does not depend on timing.
        dealt: Counter[str] = Counter()
        for call in calls:
            self._slots[dealt[call.reward] % self._widths[call.reward]].waiting.append(call)
            dealt[call.reward] += 1
        results = _BatchResults(self._proven)
        try:
            while busy := [slot for slot in self._slots if slot.busy]:
                for slot in busy:
                    slot.advance(results)
                if connections := [slot.process.connection for slot in busy if slot.process and slot.sent]:
                    wait(connections, _POLL_INTERVAL)
        except BaseException:
            for slot in self._slots:
                slot.kill()
                slot.waiting, slot.suspects = [], []
            raise
        return [results.outcomes[call] for call in calls]

    def close(self) -> None:
        for slot in self._slots:
            if slot.process is not None:
                slot.process.stop()
            slot.kill()


class _BatchResults:
    """Collects the outcomes of one batch of calls."""

    def __init__(self, proven: set[str]) -> None:
        """`proven` holds the rewards that have ever finished a call, and is added to."""
        self.outcomes: dict[Call, Outcome] = {}
        self._proven = proven
        self._working: set[str] = set()
        self._losses: dict[str, list[Failure]] = {}

    def finished(self, call: Call, outcome: Outcome) -> None:
        self.outcomes[call] = outcome
        self._working.add(call.reward)
        self._proven.add(call.reward)

    def lost(self, call: Call, failure: Failure) -> None:
        self.outcomes[call] = failure
        self._losses.setdefault(call.reward, []).append(failure)

    def worth_trying(self, calls: Sequence[Call]) -> list[Call]:
        """Returns the calls to run. Those of a reward that always hangs fail at once, instead of each timing out."""
        for call in calls:
            losses = self._losses.get(call.reward, [])
            always_hangs = (
                sum(loss.timed_out for loss in losses) >= _HOPELESS_TIMEOUTS and call.reward not in self._proven
            )
            if always_hangs or (len(losses) >= _HOPELESS_AFTER and call.reward not in self._working):
                self.outcomes[call] = losses[0]
        return [call for call in calls if call not in self.outcomes]


class _WorkerSlot:
    """Feeds a queue of calls to one worker, and replaces the worker when it is lost."""

    def __init__(self, packed: Mapping[str, bytes], seed: int) -> None:
        self._packed, self._seed, self._folder = packed, seed, Path.cwd()
        self._styles: dict[str, Style] = {}
        self.process: WorkerProcess | None = None
        self.waiting: list[Call] = []
        self.suspects: list[Call] = []
        """These async calls were running together when a worker was lost. Each is run again alone."""
        self.sent: dict[int, Call] = {}
        self._running: set[int] = set()
        self._last_heard = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.suspects or self.sent)

    def start(self) -> dict[str, Style]:
        self.process = process = WorkerProcess("etude.rewards.worker", self._folder)
        names = ", ".join(self._packed)
        try:
            process.connection.send((self._seed, self._packed))
            if not process.connection.poll(_LOAD_TIMEOUT):
                raise UserError(f"The rewards ({names}) did not finish loading in {_LOAD_TIMEOUT:g} s.")
            answer: dict[str, Style] | str = process.connection.recv()
        except (EOFError, ConnectionError):
            raise UserError(f"The process that was loading the rewards ({names}) died: {process.stop()}.") from None
        if isinstance(answer, str):
            raise UserError(answer)
        self._styles = answer
        return self._styles

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
        self.process, self.sent, self._running = None, {}, set()

    def advance(self, results: _BatchResults) -> None:
        """Sends waiting calls, receives finished ones, and replaces a worker that is dead or overdue."""
        try:
            if not self.sent:
                self._send(results)
            if self.process is None or not self.sent:
                return
            alive = self.process.alive  # Checked before receiving, so that a dead worker's last results are read.
            self._receive(self.process, results)
        except (EOFError, ConnectionError):
            alive = False
        if self.process is not None and self.sent and not alive:
            self._replace(results, Failure(f"The reward's process died: {self.process.stop()}."))
        elif self.sent and time.monotonic() - self._last_heard > self._current_timeout():
            self._replace(results, None)

    def _send(self, results: _BatchResults) -> None:
        if self.suspects:
            calls = results.worth_trying([self.suspects.pop(0)])
        else:
            calls, self.waiting = results.worth_trying(self.waiting), []
        if not calls:
            return
        if self.process is None or not self.process.alive:
            self.kill()
            try:
                self.start()
            except UserError as error:
                raise RunError(f"A new worker could not load the rewards. {error}") from error
        assert self.process is not None
        self.sent = dict(enumerate(calls))
        self.process.connection.send_bytes(cloudpickle.dumps(calls))
        self._last_heard = time.monotonic()

    def _receive(self, process: WorkerProcess, results: _BatchResults) -> None:
        while self.sent and process.connection.poll():
            index, outcome = process.connection.recv()
            self._last_heard = time.monotonic()
            if outcome is None:
                self._running.add(index)
            else:
                self._running.remove(index)
                results.finished(self.sent.pop(index), outcome)

    def _current_timeout(self) -> float:
        running = [self.sent[index] for index in self._running]
        limits = (call.timeout + _CANCEL_GRACE * self._styles[call.reward].is_async for call in running)
        return max(limits, default=_LOAD_TIMEOUT)

    def _replace(self, results: _BatchResults, crash: Failure | None) -> None:
        # A worker lost between calls is charged to the next one, so that every loss shortens the queue.
        blamed = [self.sent.pop(index) for index in sorted(self._running) or [min(self.sent)]]
        if len(blamed) == 1:
            results.lost(blamed[0], crash or Failure.of_timeout(blamed[0]))
        else:
            self.suspects += blamed
        # Sorting by seed shuffles, so that one group of bad replies does not make the reward look hopeless.
        self.waiting += sorted(self.sent.values(), key=lambda call: call.samples[0].seed)
        self.kill()


def _pack(spec: RewardSpec) -> bytes:
    if callable(spec.source):
        with contextlib.suppress(Exception), _pickled_by_value(innermost(spec.source).__module__):
            return bytes(cloudpickle.dumps(spec))
    try:
        return bytes(cloudpickle.dumps(spec))
    except Exception as error:
        raise UserError(
            f"Reward {spec.name} cannot be sent to a worker process ({error}). Set in_process: true on it."
        ) from error


@contextlib.contextmanager
def _pickled_by_value(module_name: str) -> Iterator[None]:
    """Pickles a user's functions by value, because importing their module might load torch or start training again."""
    module = sys.modules[module_name]
    installed = module_name.partition(".")[0] == "etude" or "-packages" in (module.__file__ or "")
    if installed or module_name in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)
