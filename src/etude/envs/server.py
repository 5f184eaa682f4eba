"""Serves tool calls. Each call gets its own process, so that many run at once and one can be killed alone.

trainer -> server     the pickled tools                       server -> trainer     None, or why they do not load
                      (number, call, seed, timeout), ...                            (number, outcome) as each ends
"""

import multiprocessing
import os
import pickle
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

import psutil

from etude.chat.tool_calls import ToolCall
from etude.envs.tools import Tool, load_tools
from etude.system.secrets import scrubbed
from etude.system.user_code import seed_generators, user_traceback

_MOST_CHARACTERS = 1 << 20
_MOST_AT_ONCE = 128


@dataclass(frozen=True)
class Outcome:
    text: str
    """The model is shown this text."""
    fault: Literal["malformed", "unknown", "bad_arguments", "raised", "timed_out", "crashed"] | None = None
    traceback: str = ""


def serve(trainer: Connection) -> None:
    try:
        tools = load_tools(pickle.loads(trainer.recv()))
    except Exception as error:
        trainer.send(scrubbed(str(error)))
        return
    try:
        trainer.send(None)
        _run_calls(tools, trainer)
    finally:
        os._exit(1)  # a normal exit would wait for calls that hang


def _run_calls(tools: dict[str, Tool], trainer: Connection) -> None:
    can_fork, most = "fork" in multiprocessing.get_all_start_methods(), _most_at_once()
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    waiting: deque[tuple[int, ToolCall, int, float]] = deque()
    running: dict[Any, tuple[int, Any, float]] = {}
    while True:
        soonest = min((deadline for _, _, deadline in running.values()), default=None)
        ready = wait([trainer, *running], soonest and max(0.0, soonest - time.monotonic()))
        for pipe, (number, child, deadline) in list(running.items()):
            if pipe in ready or time.monotonic() >= deadline:
                outcome = _received(pipe) if pipe in ready else Outcome("it took too long", "timed_out")
                _kill(child, with_descendants=outcome.fault == "timed_out")
                pipe.close()
                del running[pipe]
                trainer.send((number, outcome))
        if trainer in ready:
            waiting.append(trainer.recv())
        while waiting and len(running) < most:
            number, call, seed, timeout = waiting.popleft()
            pipe, theirs = context.Pipe(duplex=False)
            child = context.Process(target=_answer, args=(tools[call.name], call, seed, theirs, trainer))
            child.start()
            theirs.close()
            running[pipe] = (number, child, time.monotonic() + timeout)


def _most_at_once() -> int:
    if sys.platform == "win32":
        return 60  # Windows can wait on only about this many handles
    import resource

    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_AT_ONCE if descriptors < 0 else max(1, min(_MOST_AT_ONCE, descriptors // 8))


def _kill(child: Any, *, with_descendants: bool) -> None:
    """Kills a call's process, and its descendants if asked.

    All of them stay in the server's process group, so that they are killed if the trainer dies.
    """
    with suppress(psutil.Error):
        for process in psutil.Process(child.pid).children(recursive=True) if with_descendants else ():
            with suppress(psutil.Error):
                process.kill()
    child.kill()
    child.join()
    child.close()


def _received(pipe: Connection) -> Outcome:
    try:
        outcome: Outcome = pipe.recv()
    except (EOFError, OSError):
        return Outcome("it crashed", "crashed")
    return outcome


def _answer(tool: Tool, call: ToolCall, seed: int, pipe: Connection, trainer: Connection) -> None:
    trainer.close()
    seed_generators(seed)
    try:
        arguments = tool.bind(call)
    except ValueError as error:
        pipe.send(Outcome(scrubbed(str(error)), "bad_arguments"))
        return
    try:
        pipe.send(Outcome(tool.run(arguments)[:_MOST_CHARACTERS]))
    except BaseException as error:  # sys.exit() too
        text = scrubbed(f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS])  # the model could learn to repeat a key
        pipe.send(Outcome(text, "raised", user_traceback(error)))
