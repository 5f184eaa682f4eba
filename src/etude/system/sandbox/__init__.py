"""Runs Python that a model wrote, in a process that the Linux kernel confines with Landlock and seccomp.

The program can read Python's own installation and the system's libraries, and write to its scratch folder. It cannot
open a socket, start a process or signal another, and it gets none of the user's environment.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from signal import Signals
from typing import IO

from etude.errors import UserError

_LAUNCHER = Path(__file__).with_name("launcher.py")
_MEGABYTE = 1 << 20
_SCRATCH_BYTES, _SCRATCH_FILES = 64 * _MEGABYTE, 1000
_LONGEST_POLL = 0.05
_WALL_FACTOR = 3
"""A program may take this many times its CPU time by the clock, so that a busy machine does not fail it."""
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1", "PYTHONHASHSEED": "0"}
_SIGNALS = {"SIGXCPU": "time", "SIGKILL": "time"}


@dataclass(frozen=True)
class Limits:
    seconds: int = 5
    """The most CPU time."""
    memory_mb: int = 1024
    file_bytes: int = 8 * _MEGABYTE
    """The most in any one file, which includes standard output and standard error."""


@dataclass(frozen=True)
class Result:
    exit_code: int
    stdout: str
    stderr: str
    exceeded: str | None
    """This names the limit at which the program was killed, if it was: `time` or `disk`."""


class Program:
    """Stands for a program that is running in the sandbox."""

    def __init__(self, process: subprocess.Popen[bytes], scratch: Path, outputs: Sequence[IO[bytes]], limits: Limits):
        self._process, self._scratch, self._outputs = process, scratch, outputs
        self._deadline = time.monotonic() + _WALL_FACTOR * limits.seconds + 1

    def result(self, watching: Sequence["Program"] = ()) -> Result:
        """Waits for the program to end. It is killed at a limit, or if one that it is `watching` fills its disk."""
        exceeded = None
        while self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_LONGEST_POLL)
            is_full = any(program._overfills() for program in (self, *watching))
            if exceeded := "disk" if is_full else "time" if time.monotonic() > self._deadline else None:
                self._process.kill()
                self._process.wait()
        code = self._process.returncode
        stdout, stderr = (file.seek(0) or file.read().decode(errors="replace") for file in self._outputs)
        by_signal = _SIGNALS.get(Signals(-code).name) if -32 < code < 0 else None
        return Result(code, str(stdout), str(stderr), exceeded or by_signal)

    def _overfills(self) -> bool:
        with suppress(FileNotFoundError):  # the program has just removed a file
            sizes = [file.lstat().st_size for file in self._scratch.iterdir()]
            return sum(sizes) > _SCRATCH_BYTES or len(sizes) > _SCRATCH_FILES
        return False


@contextmanager
def started(source: str, limits: Limits, stdin: str = "", descriptors: Sequence[int] = ()) -> Iterator[Program]:
    """Starts a program, which also inherits the given file descriptors, and kills it at the end of the block."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-sandbox-")))
        given, source_file, *outputs = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
        for file, text in ((given, stdin), (source_file, source)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        settings = json.dumps(asdict(limits) | {"source": source_file.fileno()})
        process = subprocess.Popen(
            [sys.executable, "-P", "-B", "-X", "utf8", "-X", "int_max_str_digits=0", str(_LAUNCHER), settings],
            stdin=given,
            stdout=outputs[0],
            stderr=outputs[1],
            cwd=scratch,
            env=_ENVIRONMENT | {"TMPDIR": str(scratch)},
            pass_fds=(source_file.fileno(), *descriptors),
            start_new_session=True,  # so that Ctrl-C, which lets a step finish, does not fail its programs
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield Program(process, scratch, outputs, limits)


def run(source: str, limits: Limits, stdin: str = "") -> Result:
    with started(source, limits, stdin) as program:
        return program.result()


@cache
def require_sandbox(purpose: str) -> None:
    """Raises `UserError` unless programs can be confined on this machine. None is ever run unconfined."""
    cause = "it works only on Linux"
    if sys.platform == "linux":
        if (result := run("print(6 * 7)", Limits())).stdout == "42\n":
            return
        cause = result.stderr.strip().rpartition("\n")[2] or f"its process ended with {result.exit_code}"
    raise UserError(
        f"{purpose} runs code that the model wrote, and there is no sandbox here: {cause}. "
        "It needs Linux 5.13 or later with Landlock turned on, and the library libseccomp."
    )
