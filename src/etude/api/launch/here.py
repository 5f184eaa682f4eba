"""Runs several ranks on this machine.

The calling process is rank 0 (the leader), so signals and the display work as in a single process. The other ranks (the
followers) are its subprocesses.
"""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import cloudpickle
import psutil

from etude.distributed.ranks import Ranks
from etude.errors import RankLost, RunError, UserError

T = TypeVar("T")

_FOLLOWER = """\
import sys
arguments, sys.path[:] = sys.argv[1:6], sys.argv[6:]
from etude.cli.process import keep_freed_memory, quieten_libraries
keep_freed_memory(), quieten_libraries()
from etude.api.launch.here import follow
follow(*arguments)
"""
_SECONDS_TO_NOTICE, _SECONDS_TO_LEAVE = 10, 20


def everywhere(ranks: Ranks, job: Callable[[Ranks], T]) -> T:
    """Sends `job` from rank 0 to the other ranks, runs it on all of them, and returns rank 0's result."""
    try:
        sent = cloudpickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"run.processes: an object in the config cannot be sent to another process: {error}. "
            "Name it as file.py:name instead."
        ) from None
    _next_job(ranks, sent)
    return job(ranks)


def _next_job(ranks: Ranks, sent: bytes | None = None) -> bytes | None:
    return ranks.on_rank_zero(lambda: sent)


@contextmanager
def with_followers(size: int, device: str) -> Iterator[Ranks]:
    """Starts `size - 1` follower processes, and yields this process's `Ranks`. On exit they are ended."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as open_parts:
        followers = [open_parts.enter_context(_follower(scratch, rank, size, device)) for rank in range(1, size)]
        folder = Path(scratch)
        try:
            with _watching(followers, folder), _joined(folder, 0, size, device) as ranks:
                yield ranks
                _next_job(ranks, None)  # NCCL needs all ranks to leave together
        except RankLost as error:
            raise _what_became_of(followers, folder) or error from None


def follow(leader: str, folder: str, rank: str, size: str, device: str) -> None:
    """Runs a follower process: it joins the group, and does each job that the leader sends."""

    def leave_with_leader() -> None:
        # This polls, because on Windows a thread that waits on standard input deadlocks the import of NumPy.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(leader))
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=leave_with_leader, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):  # the leader decides when to stop
        signal.signal(number, signal.SIG_IGN)
    with ExitStack() as open_parts:
        try:
            ranks = open_parts.enter_context(_joined(Path(folder), int(rank), int(size), device))
            while job := _next_job(ranks):
                pickle.loads(job)(ranks)
        except (UserError, RunError) as error:
            if not isinstance(error, RankLost):
                Path(folder, f"error-{rank}").write_text(str(error), encoding="utf-8")
            time.sleep(_SECONDS_TO_NOTICE)  # usually the leader hits the same error, and ends this process
            os._exit(1)


@contextmanager
def _follower(folder: str, rank: int, size: int, device: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-c", _FOLLOWER, *map(str, (os.getpid(), folder, rank, size, device, *sys.path))]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _joined(folder: Path, rank: int, size: int, device: str) -> Iterator[Ranks]:
    """Joins the process group.

    The ranks find each other through a file and talk on loopback, so nothing listens on the network.
    """
    import torch

    from etude.distributed.group import joined_group

    threads = torch.get_num_threads()
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "")
    unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if loopback and name not in os.environ]
    os.environ.update(dict.fromkeys(unset, loopback))
    torch.set_num_threads(max(1, threads // size))
    try:
        store = torch.distributed.FileStore(str(folder / "store"), size)  # type: ignore[attr-defined]
        with joined_group(rank, size, rank, size, device, store) as ranks:
            yield ranks
    finally:
        torch.set_num_threads(threads)
        for name in unset:
            del os.environ[name]


@contextmanager
def _watching(followers: list[subprocess.Popen[bytes]], folder: Path) -> Iterator[None]:
    """Watches the followers from a thread, and raises `RankLost` in the leader if one dies.

    By itself the leader would notice only at its next collective call, which may be far off, and with NCCL it would
    never notice.
    """
    over, leader = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not any(follower.poll() for follower in followers):
            if over.wait(0.5):
                return
        if not over.wait(_SECONDS_TO_NOTICE):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(leader), ctypes.py_object(RankLost))
        if not over.wait(_SECONDS_TO_LEAVE):
            print(f"Error: {_what_became_of(followers, folder)}", file=sys.stderr, flush=True)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _what_became_of(followers: list[subprocess.Popen[bytes]], folder: Path) -> RankLost | None:
    """Returns an error that says which follower failed and why, or None if none has."""
    for told in sorted(folder.glob("error-*")):
        return RankLost(f"Process {told.name.removeprefix('error-')} failed: {told.read_text(encoding='utf-8')}")
    with suppress(subprocess.TimeoutExpired):  # a dying process closes its connections just before it exits
        followers[0].wait(2)
    codes = sorted((code, rank) for rank, follower in enumerate(followers, 1) if (code := follower.poll()))
    for code, rank in codes[:1]:
        how = f"was killed by {signal.Signals(-code).name}, perhaps for lack of memory" if code < 0 else "failed"
        return RankLost(f"Process {rank} {how}.")
    return None
