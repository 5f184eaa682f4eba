"""Listens for a request to end before the last step: a signal, or a file in the run folder."""

import _thread
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from etude.errors import Abandoned
from etude.system.removal import remove_files

log = logging.getLogger("etude")

_AT_ONCE = "at once"
"""The text of a STOP file by which one of a run's processes passes an urgent request on to the others."""
_SECONDS_BETWEEN_LOOKS = 0.25


class _Interrupt(KeyboardInterrupt):
    """Breaks out of any code, the user's included, as a second Ctrl-C does."""


class StopRequest:
    """Is true once a signal or the STOP file has asked the run to stop.

    Ctrl-C and the file let the step finish. SIGTERM and SIGHUP are urgent, since a scheduler kills the run soon after
    it sends them: 30 seconds later under torchrun, Slurm and Kubernetes. They end any work that is `interruptible`.
    """

    def __init__(self, file: Path, silent: bool = False) -> None:
        self._file, self._silent = file, silent
        self.signal: int | None = None
        self._urgent = self._hears_signals = False
        self._may_interrupt: Callable[[], bool] | None = None

    def __bool__(self) -> bool:
        return self.signal is not None or self._file.exists()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns SIGINT, SIGTERM and SIGHUP into a stop request. This works only in the main thread."""
        self._hears_signals = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._hear) for number in numbers if self._hears_signals}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            remove_files(self._file.parent, [self._file.name])

    @contextmanager
    def following_other_processes(self) -> Iterator[None]:
        """Makes an urgent request to any of the run's processes act in this one too."""
        over = threading.Event()

        def watch() -> None:
            while not over.wait(_SECONDS_BETWEEN_LOOKS) and not self._urgent:
                with suppress(OSError):
                    if self._file.read_bytes() == _AT_ONCE.encode():
                        self._signal_self()
                        return

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()

    def pass_on(self) -> None:
        """Tells the run's other processes of the signal, through the STOP file."""
        with suppress(OSError):  # the folder may not exist yet
            if self._urgent:
                self._file.write_text(_AT_ONCE, encoding="utf-8")
            else:
                self._file.touch()

    def drop_passed_on(self) -> None:
        """Deletes a STOP file by which another process passed on an urgent signal. One that the user made stays."""
        with suppress(OSError):
            if self._file.read_bytes() == _AT_ONCE.encode():
                remove_files(self._file.parent, [self._file.name])

    @contextmanager
    def interruptible(self, allowed: Callable[[], bool]) -> Iterator[None]:
        """Ends the enclosed work with `Abandoned` if there is an urgent request and `allowed()` is true."""
        outer = self._may_interrupt
        try:
            try:
                self._may_interrupt = allowed
                self._interrupt_if_due()
                yield
                self._interrupt_if_due()  # the user's code may have caught the first
            finally:
                self._may_interrupt = outer
        except _Interrupt:
            raise Abandoned("The run was asked to stop at once.") from None

    def _interrupt_if_due(self) -> None:
        if self._urgent and self._may_interrupt and self._may_interrupt():
            raise _Interrupt

    def _signal_self(self) -> None:
        if not self._hears_signals:
            self._urgent = True
        elif sys.platform == "win32":
            _thread.interrupt_main(signal.SIGTERM)
        else:  # a real signal also wakes a thread that waits
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _hear(self, number: int, frame: object) -> None:
        if self.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._urgent:
            return
        self.signal = number
        # torchrun passes Ctrl-C on, and then kills its workers just as it does after SIGTERM.
        self._urgent = number != signal.SIGINT or "TORCHELASTIC_RUN_ID" in os.environ
        plan = "Saving the last finished step." if self._urgent else "Finishing this step, then saving."
        with suppress(OSError):  # unbuffered, since the signal may have cut into another write
            if not self._silent:
                os.write(2, f"\n{plan} Press Ctrl-C to quit at once.\n".encode())
        if self._urgent:
            self.pass_on()
            self._interrupt_if_due()
