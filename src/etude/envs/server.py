"""The program that runs tools. It forks for each call, so any number run at once, and one can be killed alone.

trainer -> server     the pickled tools                       server -> trainer     None, or why they do not load
                      (number, call, seed, timeout), ...                            (number, outcome) as each ends
"""

import multiprocessing
import os
import pickle
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

from etude.envs.calls import ToolCall
from etude.envs.tools import Tool, load_tools
from etude.user_code import seed_generators, user_traceback

_MOST_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Outcome:
    text: str
    """For the model."""
    fault: Literal["malformed", "unknown", "bad_arguments", "raised", "timed_out", "crashed"] | None = None
    traceback: str = ""


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    trainer, fork = Connection(descriptor), multiprocessing.get_context("fork")
    running: dict[Any, tuple[int, Any, float]] = {}
    try:
        try:
            tools = load_tools(pickle.loads(trainer.recv()))
        except Exception as error:
            trainer.send(str(error))
            return
        trainer.send(None)
        while True:
            soonest = min((deadline for _, _, deadline in running.values()), default=None)
            ready = wait([trainer, *running], soonest and max(0.0, soonest - time.monotonic()))
            for pipe, (number, child, deadline) in list(running.items()):
                if pipe in ready or time.monotonic() >= deadline:
                    trainer.send(
                        (number, _received(pipe) if pipe in ready else Outcome("it took too long", "timed_out"))
                    )
                    child.kill()
                    child.join()
                    pipe.close()
                    del running[pipe]
            if trainer in ready:
                number, call, seed, timeout = trainer.recv()
                pipe, theirs = fork.Pipe(duplex=False)
                child = fork.Process(target=_answer, args=(tools[call.name], call, seed, theirs, trainer))
                child.start()
                theirs.close()
                running[pipe] = (number, child, time.monotonic() + timeout)
    except (EOFError, ConnectionError):
        os._exit(0)  # a normal exit would wait for calls that hang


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
        pipe.send(Outcome(str(error), "bad_arguments"))
        return
    try:
        pipe.send(Outcome(tool.run(arguments)[:_MOST_CHARACTERS]))
    except BaseException as error:  # sys.exit() too
        pipe.send(Outcome(f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS], "raised", user_traceback(error)))
