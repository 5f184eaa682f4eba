"""Runs all the calls to an environment on one thread and one event loop, since connections are often tied to both."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from etude.errors import UserError
from etude.system.secrets import scrubbed
from etude.system.user_code import user_traceback

T = TypeVar("T")


class EnvFailed(Exception):
    """Raised when an environment fails. The message is written for the user."""


class OwnThread:
    """Runs jobs in order on a daemon thread.

    A thread cannot be killed, so one that hangs is abandoned and does not block the exit.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._runner = asyncio.Runner()
        self.stuck = False
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], T], timeout: float | None = None) -> Future[T]:
        """Queues a job and returns its future, whose only possible exception is `EnvFailed`."""
        future: Future[T] = Future()

        def give_up() -> None:
            self.stuck = True
            with suppress(InvalidStateError):
                future.set_exception(EnvFailed(f"It took more than rollout.turn_timeout, which is {timeout:g} s."))

        if timeout:
            timer = threading.Timer(timeout, give_up)
            timer.daemon = True
            timer.start()
            future.add_done_callback(lambda _: timer.cancel())
        self._jobs.put((job, future))
        return future

    def finished(self, result: Any) -> Any:
        """Awaits `result` if it is a coroutine, and otherwise returns it. Call this only from inside a job."""
        return self._runner.run(result) if inspect.iscoroutine(result) else result

    def end(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            with suppress(InvalidStateError):
                try:
                    result = job()
                except BaseException as error:  # sys.exit() too
                    explained = isinstance(error, EnvFailed | UserError)
                    future.set_exception(EnvFailed(scrubbed(str(error)) if explained else user_traceback(error)))
                else:
                    future.set_result(result)
        self._runner.close()
