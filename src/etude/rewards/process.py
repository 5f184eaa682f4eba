"""Starts and ends one worker process. It is a fresh interpreter, so it holds none of the trainer's memory."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import weakref
from multiprocessing import Pipe
from pathlib import Path

_WORKER = """\
import sys
module, descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from importlib import import_module
import_module(module).serve(int(descriptor))
"""
# A worker stuck in C code holds the interpreter's lock and cannot watch for itself, so a second, tiny process does.
# Its input closes when the trainer dies, unless a fork of the trainer still holds it: hence the check of the parent.
_WATCHDOG = """\
import os, select, sys
while os.getppid() == int(sys.argv[1]) and not select.select([0], [], [], 1)[0]:
    pass
os.killpg(0, 9)
"""
_EXIT_GRACE = 1.0


class WorkerProcess:
    """A worker in a process group of its own: Ctrl-C does not reach it, and what it started ends with it."""

    def __init__(self, folder: Path, module: str = "etude.rewards.worker") -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER, module, str(theirs.fileno()), *_import_path()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A reward's prints go to standard error, since standard output may be carrying data.
                pass_fds=[theirs.fileno()],
                process_group=0,
                cwd=folder,
                env={"PYTHONHASHSEED": "0", **os.environ},
            )
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(os.getpid())],
            stdin=subprocess.PIPE,
            process_group=self._process.pid,
        )
        self._end_group = weakref.finalize(self, _end_group, self._process, watchdog, os.getpid())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._end_group()
        self.connection.close()

    def stop(self) -> str:
        """Lets the worker exit by itself, so that a reward's open files are flushed. Says how it ended."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_GRACE)
        self.kill()
        code = self._process.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


def _end_group(worker: subprocess.Popen[bytes], watchdog: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the trainer is exiting.
        return
    # The watchdog is reaped last, so until then the group's id cannot have passed to another process.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
    watchdog.communicate()


def _import_path() -> list[str]:
    """The trainer's import path with the standard library first, where a user's math.py cannot shadow it."""
    library = sysconfig.get_path("stdlib")
    entries = [str(Path(entry).absolute()) for entry in sys.path]
    return sorted(entries, key=lambda entry: not entry.startswith(library) or "-packages" in entry)
