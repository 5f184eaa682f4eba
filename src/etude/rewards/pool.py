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
"""An async call is cancelled inside its worker. The worker is killed only if that has not worked by this much later."""
_HOPELESS_AFTER = 8
"""Workers lost to one reward, with not one call finished, before the rest of its calls in the batch are given up."""


class WorkerPool:
    def __init__(self, specs: Sequence[RewardSpec], seed: int) -> None:
        packed = {spec.name: _pack(spec) for spec in specs}
        self._lanes = [_Lane(packed, seed)]
        try:
            self.styles = self._lanes[0].start()
        except BaseException:
            self._lanes[0].kill()
            raise
        self._widths = {spec.name: 1 if self.styles[spec.name].is_async else spec.concurrency or 1 for spec in specs}
        for index in range(1, max(self._widths.values())):
            self._lanes.append(_Lane({name: packed[name] for name in packed if self._widths[name] > index}, seed))

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        # Calls are dealt out in advance, so which worker's state a call meets does not depend on timing.
        dealt: Counter[str] = Counter()
        for call in calls:
            self._lanes[dealt[call.reward] % self._widths[call.reward]].waiting.append(call)
            dealt[call.reward] += 1
        ledger = _Ledger()
        try:
            while busy := [lane for lane in self._lanes if lane.busy]:
                for lane in busy:
                    lane.advance(ledger)
                if connections := [lane.process.connection for lane in busy if lane.process and lane.sent]:
                    wait(connections, _POLL_INTERVAL)
        except BaseException:
            for lane in self._lanes:
                lane.kill()
                lane.waiting, lane.suspects = [], []
            raise
        return [ledger.outcomes[call] for call in calls]

    def close(self) -> None:
        for lane in self._lanes:
            if lane.process is not None:
                lane.process.stop()
            lane.kill()


class _Ledger:
    """The outcomes of one batch so far."""

    def __init__(self) -> None:
        self.outcomes: dict[Call, Outcome] = {}
        self._working: set[str] = set()
        self._losses: dict[str, list[Failure]] = {}

    def finished(self, call: Call, outcome: Outcome) -> None:
        self.outcomes[call] = outcome
        self._working.add(call.reward)

    def lost(self, call: Call, failure: Failure) -> None:
        self.outcomes[call] = failure
        self._losses.setdefault(call.reward, []).append(failure)

    def worth_trying(self, calls: Sequence[Call]) -> list[Call]:
        """Fails the calls of a reward that always hangs, rather than wait out a deadline for each."""
        for call in calls:
            losses = self._losses.get(call.reward, [])
            if len(losses) >= _HOPELESS_AFTER and call.reward not in self._working:
                self.outcomes[call] = losses[0]
        return [call for call in calls if call not in self.outcomes]


class _Lane:
    """A queue of calls, and the succession of workers that serves it."""

    def __init__(self, packed: Mapping[str, bytes], seed: int) -> None:
        self._packed, self._seed, self._folder = packed, seed, Path.cwd()
        self._styles: dict[str, Style] = {}
        self.process: WorkerProcess | None = None
        self.waiting: list[Call] = []
        self.suspects: list[Call] = []
        """Async calls that were running together when a worker was lost. Each runs again alone."""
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

    def advance(self, ledger: _Ledger) -> None:
        """Sends what is waiting, takes in what has come back, and deals with a worker that is dead or overdue."""
        try:
            if not self.sent:
                self._send(ledger)
            if self.process is None or not self.sent:
                return
            alive = self.process.alive  # Asked first, so that a worker's last words are not missed.
            self._receive(self.process, ledger)
        except (EOFError, ConnectionError):
            alive = False
        if self.process is not None and self.sent and not alive:
            self._replace(ledger, Failure(f"The reward's process died: {self.process.stop()}."))
        elif self.sent and time.monotonic() - self._last_heard > self._patience():
            self._replace(ledger, None)

    def _send(self, ledger: _Ledger) -> None:
        if self.suspects:
            calls = ledger.worth_trying([self.suspects.pop(0)])
        else:
            calls, self.waiting = ledger.worth_trying(self.waiting), []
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

    def _receive(self, process: WorkerProcess, ledger: _Ledger) -> None:
        while self.sent and process.connection.poll():
            index, outcome = process.connection.recv()
            self._last_heard = time.monotonic()
            if outcome is None:
                self._running.add(index)
            else:
                self._running.remove(index)
                ledger.finished(self.sent.pop(index), outcome)

    def _patience(self) -> float:
        running = [self.sent[index] for index in self._running]
        limits = (call.timeout + _CANCEL_GRACE * self._styles[call.reward].is_async for call in running)
        return max(limits, default=_LOAD_TIMEOUT)

    def _replace(self, ledger: _Ledger, crash: Failure | None) -> None:
        # A worker lost between calls is charged to the next one, so that every loss shortens the queue.
        blamed = [self.sent.pop(index) for index in sorted(self._running) or [min(self.sent)]]
        if len(blamed) == 1:
            ledger.lost(blamed[0], crash or Failure.timed_out(blamed[0]))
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
    """Sends a user's function itself, not its name: importing its module might load torch, or start training again."""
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
