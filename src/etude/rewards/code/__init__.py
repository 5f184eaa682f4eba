"""Implements the `code` reward, which runs a reply's program against the row's tests in a sandbox."""

import asyncio
import json
import os
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from etude.chat.thoughts import split_thoughts
from etude.errors import UserError
from etude.rewards.code import harness
from etude.rewards.code.layouts import Asserts, Pairs, defined_in, names_in, parsed, tests_of
from etude.system import sandbox
from etude.types import Task

_BLOCK = re.compile(r"^[ \t]*```(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
_HARNESS = Path(harness.__file__).read_text(encoding="utf-8")


class Code:
    """Returns 1.0 if the reply's program passes every test, and otherwise 0.0."""

    def __init__(self, seconds: int = 5, memory_mb: int = 1024) -> None:
        if not all(isinstance(limit, int) and limit > 0 for limit in (seconds, memory_mb)):
            raise UserError("seconds and memory_mb must be whole numbers above 0.")
        sandbox.require_sandbox("The code reward")
        self._limits = sandbox.Limits(seconds, memory_mb)
        self._threads = ThreadPoolExecutor(os.cpu_count())

    async def __call__(self, reply: str, task: Task) -> float:
        tests, parts = tests_of(task), split_thoughts(reply)
        program = program_in(parts.all_said, tests)
        if parts.unfinished_at is not None or not parsed(program):
            return 0.0
        return float(await asyncio.get_running_loop().run_in_executor(self._threads, self._passes, program, tests))

    def _passes(self, program: str, tests: Asserts | Pairs) -> bool:
        if isinstance(tests, Pairs):
            results = ((sandbox.run(program, self._limits, given), wanted) for given, wanted in tests.pairs)
            return all(not one.exit_code and _lines(one.stdout) == _lines(wanted) for one, wanted in results)
        names = sorted(names_in(parsed(tests.source)))
        jobs: list[dict[str, object]] = [
            {"program": program},
            {"tests": tests.source, "given": tests.given, "entry_points": tests.entry_points, "names": names},
        ]
        with ExitStack() as running:
            with ExitStack() as own_ends:  # once these are closed, each side sees it at once if the other ends
                calls, answers = os.pipe(), os.pipe()
                for descriptor in (*calls, *answers):
                    own_ends.callback(os.close, descriptor)
                sides = [
                    running.enter_context(
                        sandbox.started(_HARNESS, self._limits, json.dumps(job | {"pipes": ends}), ends)
                    )
                    for job, ends in zip(jobs, [(calls[0], answers[1]), (answers[0], calls[1])], strict=True)
                ]
            return sides[1].result(watching=sides[:1]).exit_code == harness.PASSED


def program_in(said: str, tests: Asserts | Pairs) -> str:
    """Returns the reply's last block of Python, or the whole reply if it has no block.

    Where the tests call functions, a block that only shows how to use them is passed over. A reply that just completes
    the function which the prompt began follows that prompt.
    """
    blocks = [code for language, code in _BLOCK.findall(said) if language.lower() in ("", "py", "python", "python3")]
    if isinstance(tests, Pairs):
        named = [code for language, code in _BLOCK.findall(said) if language.lower().startswith("py")]
        return textwrap.dedent((named or blocks or [said])[-1])
    needed = names_in(parsed(tests.source))
    defining = [code for code in map(textwrap.dedent, blocks or [said]) if needed & set(defined_in(parsed(code)))]
    return f"{tests.given}\n{(defining or blocks or [said])[-1]}"


def _lines(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]
