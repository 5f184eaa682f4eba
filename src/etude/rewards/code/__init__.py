"""Implements the `code` reward, which runs a reply's program against the row's tests in a sandbox."""

import asyncio
import json
import math
import os
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from etude.chat.thoughts import split_thoughts
from etude.errors import UserError
from etude.rewards.code import harness
from etude.rewards.code.layouts import Asserts, Pairs, defined_in, modules_in, names_in, parsed, tests_of
from etude.system import sandbox
from etude.types import Task

# A fence may open after other text if it names Python, and may close at the end of the last line of code.
_BLOCK = re.compile(
    r"(?:^[ \t]*```|```(?=(?i:py)))(\w*+)[^\n`]*+\n(.*?)(?:^[ \t]*```|```$|\Z)", re.DOTALL | re.MULTILINE
)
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
            return all(not one.exit_code and _is_same_output(one.stdout, wanted) for one, wanted in results)
        tree = parsed(tests.source)
        names = {"names": sorted(names_in(tree)), "modules": modules_in(tree), "entry_points": tests.entry_points}
        jobs: list[dict[str, object]] = [
            {"program": program, "given": tests.given},
            {"tests": tests.source, "given": tests.given, **names},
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
    needed = set(tests.entry_points) or names_in(parsed(tests.source))
    defining = [code for code in map(textwrap.dedent, blocks or [said]) if needed & set(defined_in(parsed(code)))]
    return defining[-1] if defining else f"{tests.given}\n{(blocks or [said])[-1]}"


def _is_same_output(printed: str, wanted: str) -> bool:
    with suppress(ValueError):  # the numbers of lines or of words differ
        lines = zip(printed.strip().splitlines(), wanted.strip().splitlines(), strict=True)
        return all(
            _is_same_word(*words) for one, other in lines for words in zip(one.split(), other.split(), strict=True)
        )
    return False


def _is_same_word(printed: str, wanted: str) -> bool:
    """Compares two words. A wanted number with a decimal point may be written with more or fewer digits."""
    if printed == wanted or not re.fullmatch(r"-?\d+\.\d+", wanted):
        return printed == wanted
    with suppress(ValueError):
        return math.isclose(float(printed), float(wanted), rel_tol=1e-6, abs_tol=1e-9)
    return False
