"""Finds a row's tests, in the layouts of MBPP, HumanEval and APPS."""

import ast
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from etude.errors import UserError
from etude.system.literals import unpack
from etude.types import Task

_ASSERT_COLUMNS = ("test_list", "tests", "test", "test_cases")
_PAIR_COLUMNS = ("input_output", "tests", "test_cases")
# The starter code of APPS uses these names and does not import them.
_USUAL_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache, reduce
from itertools import accumulate, combinations, permutations, product
from typing import Dict, List, Optional, Set, Tuple
"""


@dataclass(frozen=True)
class Asserts:
    """Holds tests that call the program's functions."""

    source: str
    given: str = ""
    """The task itself supplies this code, as HumanEval's prompt does. The tests use their own copy of it."""
    entry_points: tuple[str, ...] = ()
    """These names always come from the program, even if they are built in or `given`."""


@dataclass(frozen=True)
class Pairs:
    """Holds tests that give the program some input, and compare what it prints."""

    pairs: Sequence[tuple[str, str]]


def tests_of(task: Task) -> Asserts | Pairs:
    columns = {name.strip().lower(): unpack(value) for name, value in task.extra.items()}
    for table in (*(columns.get(name) for name in _PAIR_COLUMNS), columns):
        if pairs := _pairs(table):
            name = (table.get("fn_name") if isinstance(table, Mapping) else None) or columns.get("fn_name")
            return (
                _calls(name, pairs) if name else Pairs([(_as_text(given), _as_text(wanted)) for given, wanted in pairs])
            )
    found = next((value for name in _ASSERT_COLUMNS if _is_source(value := columns.get(name))), None)
    if found is None:
        raise UserError(
            f"{task.id or 'The task'} has no tests for the code reward. Give asserts in test_list, tests or test, "
            "or pairs in input_output, or in inputs and outputs."
        )
    setup = [_as_text(columns.get(name) or "") for name in ("test_imports", "test_setup_code")]
    source, entry_point = "\n".join([*setup, _as_text(found)]), columns.get("entry_point")
    if (tree := parsed(source)) is None:
        raise UserError(f"The tests of {task.id or 'the task'} are not valid Python.")
    used = names_in(tree)
    if problem := _why_never_run(tree, has_entry_point=bool(entry_point)):
        raise UserError(f"The tests of {task.id or 'the task'} {problem}.")
    for function in defined_in(tree):
        if function not in used and (function.startswith("test") or (function == "check" and entry_point)):
            source += f"\n{function}({entry_point if function == 'check' else ''})"
    if entry_point:
        prompt = task.prompt if isinstance(task.prompt, str) else ""
        return Asserts(source, prompt if entry_point in defined_in(parsed(prompt)) else "", (entry_point,))
    # MBPP names no entry point, and a few of its functions have the name of a built-in one.
    solution = columns.get("code")
    return Asserts(source, "", tuple(set(defined_in(parsed(solution if isinstance(solution, str) else ""))) & used))


def _why_never_run(tree: ast.Module, *, has_entry_point: bool) -> str | None:
    """Returns the reason, if there is one, why these tests would fail every program without judging it."""
    used = names_in(tree)
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name not in used:
            if any(isinstance(one, ast.FunctionDef) and one.name.startswith("test") for one in node.body):
                return (
                    f"are methods of the class {node.name}, which the code reward does not run. Write them as asserts"
                )
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":
            return (
                "import the module solution, which does not exist. Remove that line, and they get the program's names"
            )
        elif isinstance(node, ast.FunctionDef) and node.name == "check" and "check" not in used and not has_entry_point:
            return "define check, but never call it. Name the function to check in the column entry_point"
    return None


def parsed(source: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def names_in(tree: ast.Module | None) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if tree else set()


def modules_in(tree: ast.Module | None) -> list[str]:
    """Returns the standard library's modules that the code takes an attribute of, as in `math.isclose`."""
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)) if tree else ()
    return sorted({one.id for one in owners if isinstance(one, ast.Name)} & sys.stdlib_module_names)


def defined_in(tree: ast.Module | None) -> list[str]:
    return [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)] if tree else []


def _pairs(table: Any) -> list[tuple[Any, Any]]:
    if isinstance(table, list) and all(isinstance(one, Mapping) and {"input", "output"} <= one.keys() for one in table):
        return [(one["input"], one["output"]) for one in table]
    if not isinstance(table, Mapping) or not all(isinstance(table.get(key), list) for key in ("inputs", "outputs")):
        return []
    if len(table["inputs"]) != len(table["outputs"]):
        raise UserError(f"The tests have {len(table['inputs'])} inputs and {len(table['outputs'])} outputs.")
    return list(zip(table["inputs"], table["outputs"], strict=True))


def _calls(name: str, pairs: Sequence[tuple[Any, Any]]) -> Asserts:
    """Turns APPS's pairs of arguments and results into asserts. It often wraps a result in a list."""
    source = f"""
import json as _json
_function = {name} if Solution is None else Solution().{name}
for _arguments, _wanted in {list(pairs)!r}:
    _found = _json.loads(_json.dumps(_function(*_arguments)))
    assert _found == _wanted or [_found] == _wanted
"""
    if not str(name).isidentifier() or not all(isinstance(arguments, list) for arguments, _ in pairs):
        raise UserError("With fn_name, that must be a function's name, and each input a list of its arguments.")
    return Asserts(source, _USUAL_IMPORTS, ("Solution", name))


def _is_source(value: Any) -> bool:
    return bool(value) and all(isinstance(one, str) for one in (value if isinstance(value, list) else [value]))


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
