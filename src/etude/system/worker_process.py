"""Starts and stops the processes that run a user's rewards or tools.

Each is a fresh interpreter, without the trainer's memory.
"""

import contextlib
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import sysconfig
import weakref
from pathlib import Path
from typing import Any

_WORKER = """\
import sys
module, handle, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from importlib import import_module
from etude.system.worker_process import connection_to_trainer
import_module(module).serve(connection_to_trainer(int(handle)))
"""
# The watchdog is a second, tiny process that kills the worker when the trainer dies. The worker cannot do that itself,
# because it may be stuck in C code that holds the GIL. The watchdog's stdin closes when the trainer dies, unless a fork
# of the trainer still holds it open, so the watchdog also checks who its parent is.
_WATCHDOG = """\
import os, select, subprocess, sys
if sys.platform == "win32":
    sys.stdin.read()
    subprocess.run(["taskkill", "/F", "/T", "/PID", sys.argv[2]], capture_output=True)
    sys.exit()
while os.getppid() == int(sys.argv[1]) and not select.select([0], [], [], 1)[0]:
    pass
os.killpg(0, 9)
"""
_EXIT_GRACE = 1.0


class WorkerProcess:
    """Runs a worker in its own process group, so that Ctrl-C does not reach it and its children end with it."""

    def __init__(self, module: str, folder: Path) -> None:
        """Starts a process in `folder` that calls `serve(connection)` of `module`."""
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER, module, str(theirs.fileno()), *_import_path()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A reward's prints go to standard error, since standard output may be carrying data.
                cwd=folder,
                env={"PYTHONHASHSEED": "0", **os.environ},
                **_inheriting(theirs.fileno()),
                **_in_group(0),
            )
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(os.getpid()), str(self._process.pid)],
            stdin=subprocess.PIPE,
            **_in_group(self._process.pid),
        )
        self._end_group = weakref.finalize(self, _end_group, self._process, watchdog, os.getpid())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._end_group()
        self.connection.close()

    def stop(self) -> str:
        """Gives the worker time to exit and flush its open files, kills it, and returns how it ended."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_GRACE)
        self.kill()
        code = self._process.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


def connection_to_trainer(handle: int) -> Any:
    """Opens the worker's end of the pipe, and keeps the worker's own children from inheriting it."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return multiprocessing.connection.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return multiprocessing.connection.Connection(handle)


def _inheriting(handle: int) -> dict[str, Any]:
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}


def _in_group(leader: int) -> dict[str, Any]:
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"process_group": leader}


def _end_group(worker: subprocess.Popen[Any], watchdog: subprocess.Popen[Any], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the trainer is exiting.
        return
    if sys.platform != "win32":  # On Windows the watchdog kills the worker once its stdin is closed.
        # The watchdog is not yet reaped, so the group's id cannot have passed to another process.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
    watchdog.communicate()
    worker.wait()


def _import_path() -> list[str]:
    """Returns the trainer's import path with the standard library first, so that a user's math.py cannot shadow it."""
    library = sysconfig.get_path("stdlib")
    entries = [str(Path(entry).absolute()) for entry in sys.path]
    return sorted(entries, key=lambda entry: not entry.startswith(library) or "-packages" in entry)
