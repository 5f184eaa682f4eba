"""Sends tool calls from the trainer to the tool server process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import cloudpickle

from etude.chat.tool_calls import ToolCall
from etude.envs.server import Outcome
from etude.errors import UserError
from etude.system.worker_process import WorkerProcess


class Toolbox:
    """Runs tool calls for any thread. If the server dies, its calls in flight fail and a new server is started."""

    def __init__(self, sources: Sequence[str | Callable[..., Any]], timeout: float) -> None:
        try:
            self._packed = cloudpickle.dumps(list(sources))
        except Exception as error:
            raise UserError(
                f"rollout.tools cannot be copied to their process ({error}). Use file.py:function."
            ) from None
        self._timeout, self._folder = timeout, Path.cwd()
        self._lock, self._numbers = threading.Lock(), count()
        self._start()

    def begin(self, call: ToolCall, seed: int) -> Future[Outcome]:
        with self._lock:
            if self._ended.is_set():
                self._start()
            number, future = next(self._numbers), Future[Outcome]()
            self._awaited[number] = future
            with suppress(OSError):
                self._server.connection.send((number, call, seed, self._timeout))
            if self._ended.is_set():
                _fail(self._awaited)
        return future

    def _start(self) -> None:
        self._server = WorkerProcess("etude.envs.server", self._folder)
        self._awaited: dict[int, Future[Outcome]] = {}
        self._ended = threading.Event()
        try:
            self._server.connection.send(self._packed)
            problem = self._server.connection.recv()
        except (EOFError, OSError):
            problem = f"it ended with {self._server.stop()}"
        if problem:
            self._ended.set()
            raise UserError(f"rollout.tools failed to load in the tool process: {problem}")
        # The thread holds no reference to the server, so the server stops when this object is garbage collected.
        threading.Thread(
            target=_listen, args=(self._server.connection, self._awaited, self._ended), daemon=True
        ).start()


def _listen(connection: Any, awaited: dict[int, Future[Outcome]], ended: threading.Event) -> None:
    with suppress(EOFError, OSError):
        while True:
            number, outcome = connection.recv()
            awaited.pop(number).set_result(outcome)
    ended.set()
    _fail(awaited)


def _fail(awaited: dict[int, Future[Outcome]]) -> None:
    with suppress(KeyError):
        while True:
            awaited.popitem()[1].set_result(Outcome("it crashed", "crashed"))
