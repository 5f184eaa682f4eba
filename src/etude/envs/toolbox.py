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
from etude.envs.tools import load_tools
from etude.errors import UserError, did_you_mean
from etude.system.seeds import derive_seed
from etude.system.worker_process import WorkerProcess

MOST_CALLS = 16


class Toolbox:
    """Runs tool calls for any thread. If the server dies, its calls in flight fail and a new server is started."""

    def __init__(self, sources: Sequence[str | Callable[..., Any]], timeout: float) -> None:
        tools = load_tools(sources)
        self.names = list(tools)
        try:
            self._packed = cloudpickle.dumps(list(sources))
        except Exception as error:
            raise UserError(
                f"rollout.tools cannot be copied to their process ({error}). Use file.py:function."
            ) from None
        self._timeout, self._folder = timeout, Path.cwd()
        self._lock, self._numbers = threading.Lock(), count()
        self._start()

    def run(self, calls: Sequence[ToolCall], seed: int) -> list[Outcome]:
        """Runs the calls concurrently, and returns their outcomes in order."""
        started = [self._begin(call, derive_seed(seed, index)) for index, call in enumerate(calls[:MOST_CALLS])]
        excess = [Outcome(f"only {MOST_CALLS} calls are made in a turn", "malformed")] * (len(calls) > MOST_CALLS)
        return [one if isinstance(one, Outcome) else one.result() for one in started] + excess

    def _begin(self, call: ToolCall, seed: int) -> Outcome | Future[Outcome]:
        if call.malformed:
            return Outcome("this is not a well-formed call", "malformed")
        if call.name not in self.names:
            return Outcome(f"there is no tool {call.name}. {did_you_mean(call.name, self.names)}", "unknown")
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
