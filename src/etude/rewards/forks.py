"""Ends a copy of the process that a reward has forked and let return, before it can answer in the worker's place."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

from etude.errors import UserError

_WAIT_FOR_COPIES = 0.5


@contextmanager
def copies_ended() -> Iterator[None]:
    """Ends any forked copy of the process as it leaves the block."""
    original = os.getpid()
    try:
        yield
    finally:
        if os.getpid() != original:
            os._exit(0)


@contextmanager
def single_return() -> Iterator[None]:
    """Raises `UserError` if a forked copy returns from the block too. A copy that exits by itself is no mistake."""
    if sys.platform == "win32":
        yield
        return
    original, (reading, writing) = os.getpid(), os.pipe()
    with os.fdopen(reading, "rb", buffering=0) as returns:
        with os.fdopen(writing, "wb", buffering=0) as report, copies_ended():
            yield
            if os.getpid() != original:
                with suppress(OSError):
                    report.write(b"!")
        # The pipe is at its end at once, unless a copy is still running.
        if wait([reading], _WAIT_FOR_COPIES) and returns.read(1):
            raise UserError("It forked, and the child process returned too. End the child with os._exit().")
