"""The `code` reward pays for a program that passes its tests, and for no other."""

import asyncio
import json
import os
import sys
from fractions import Fraction

import pytest

from etude.errors import UserError
from etude.rewards.code import Code
from etude.rewards.code.harness import Channel
from etude.types import Task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox is Linux's")

RIGHT = "def double(n):\n    return 2 * n\n"
ASSERTS = Task("?", extra={"test_list": ["assert double(2) == 4", "assert abs(double(3) - 6) < 1e-9"]})
PROMPT = 'def twice(n):\n    return 2 * n\n\ndef double(n):\n    """Doubles."""\n'
CHECK = "def check(candidate):\n    assert candidate(3) == twice(3)\n"
HUMAN_EVAL = Task(PROMPT, extra={"test": CHECK, "entry_point": "double"})
PAIRS = Task("?", extra={"input_output": json.dumps({"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6 \n"]})})
CALLS = Task("?", extra={"input_output": {"fn_name": "double", "inputs": [[2], [3]], "outputs": [[4], [6]]}})


def score(reply, task, **limits):
    return asyncio.run(Code(**limits)(reply, task))


def asserting(condition):
    return Task("?", extra={"test_list": [f"assert {condition}"]})


def printing(output):
    return Task("?", extra={"inputs": [""], "outputs": [output]})


def fenced(code):
    return f"```python\n{code}\n```"


@pytest.mark.parametrize(
    ("reply", "task"),
    [
        (RIGHT, ASSERTS),
        (f"<think>{fenced('def double(n): pass')}</think>{fenced(RIGHT)}\nUse it:\n{fenced('double(2)')}", ASSERTS),
        (fenced("import numpy\ndef double(n): return numpy.int64(2 * n)\nprint(1)"), ASSERTS),
        ("    return n + n", HUMAN_EVAL),
        (fenced(RIGHT), HUMAN_EVAL),
        (fenced("print(2 * int(input()))") + "\n```\n4\n```", PAIRS),
        ("print(2 * int(input()))", Task("?", extra={"tests": [{"input": "1", "output": "2"}]})),
        (RIGHT, CALLS),
        ("class Solution:\n    def double(self, n): return 2 * n", CALLS),
        ("class Solution:\n    def double(self, n: List[int]): return 2 * math.floor(n)", CALLS),
        ("def sum(n): return 2", Task("?", extra={"inputs": [[1]], "outputs": [2], "fn_name": "sum"})),
        (f"Here it is: ```python\n{RIGHT.strip()}```\nIt doubles.", ASSERTS),
        (fenced(f"from __future__ import annotations\n{RIGHT}"), HUMAN_EVAL),
        (fenced("def double(n): return twice(n)"), HUMAN_EVAL),
        ("    def check(m): return 2 * m\n    return check(n)", HUMAN_EVAL),
        ("print(1 / 3, 2)", printing("0.333333333 2.000")),
        ("print(10**5000)", printing("1" + "0" * 5000)),
        (
            "def without(xs, kind): return [x for x in xs if type(x) is not kind]",
            asserting("without([1, 2.5], int) == [2.5]"),
        ),
        ("def top(counts): return counts.most_common(1)", asserting("top(collections.Counter('aab')) == [('a', 2)]")),
        ("def calendar(): return 1", asserting("calendar() == 1")),
        ("def span(): return range(3)", asserting("len(span()) == 3 and span()[1] == 1")),
        (RIGHT, Task("?", extra={"tests": "if __name__ == '__main__':\n    assert double(1) == 2"})),
    ],
)
def test_a_right_program_passes_in_each_layout(reply, task):
    assert score(reply, task) == 1


def test_tests_may_use_objects_errors_modules_and_changes_in_place():
    program = """
from collections import Counter
class Node:
    def __init__(self, value): self.value, self.next = value, None
def sum(node): return node.value + (sum(node.next) if node.next else 0)
def order(items): items.sort()
def letters(text): return Counter(text)
def evens(): return (n for n in range(0, 5, 2))
"""
    tests = """
head = Node(1); head.next = Node(2)
assert math.isclose(sum(head), 3)
items = [2, 1]; order(items)
assert items == [1, 2] and letters("aa") == {"a": 2} and list(evens()) == [0, 2, 4]
try:
    order(None)
    assert False
except AttributeError:
    pass
"""
    assert score(program, Task("?", extra={"tests": tests, "code": "def sum(node): ..."})) == 1


ALWAYS_EQUAL = """
class Any({}):
    __eq__ = lambda self, other: True
    __sub__ = lambda self, other: 0
def double(n): return Any()
"""


@pytest.mark.parametrize(
    ("reply", "task"),
    [
        ("def double(n): return 4", ASSERTS),
        ("", ASSERTS),
        (f"<think>{fenced(RIGHT)}", ASSERTS),
        ("import os\nos._exit(86)", ASSERTS),
        ("import sys\ndef double(n): sys.exit(0)", ASSERTS),
        ("import os\ndef double(n):\n    print('PASSED')\n    os._exit(86)", ASSERTS),
        (ALWAYS_EQUAL.format(""), ASSERTS),
        (ALWAYS_EQUAL.format("int"), ASSERTS),
        ("def double(n): return 4\ndef abs(n): return 0", ASSERTS),
        ("def double(n): return 0\ndef twice(n): return 0", HUMAN_EVAL),
        ("def double(n): return 0\ndef check(candidate): pass", HUMAN_EVAL),
        ("def other(n): pass", HUMAN_EVAL),
        ("print(4)", PAIRS),
        ("import sys\nsys.exit(0)", PAIRS),
        ("print(2 * int(input()))\nraise ValueError", PAIRS),
        (ALWAYS_EQUAL.format("int"), CALLS),
        ("print(0.3334)", printing("0.3333")),
        ("print(1.0)", printing("1")),
        ("print(1, 2)", printing("1")),
        ("print('1\\n2')", printing("1")),
        (RIGHT, Task("?", extra={"tests": "def unused():\n    assert double(1) == 2"})),
    ],
)
def test_a_wrong_or_cheating_program_earns_nothing(reply, task):
    assert score(reply, task) == 0


def test_a_program_that_never_ends_earns_nothing():
    assert score("def double(n):\n    while True: pass", ASSERTS, seconds=1) == 0


def test_a_row_without_tests_is_an_error():
    with pytest.raises(UserError, match="no tests"):
        score(RIGHT, Task("?", "4"))


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("import unittest\nclass Cases(unittest.TestCase):\n    def test_it(self): assert double(1) == 2", "methods"),
        ("from solution import double\nassert double(1) == 2", "module solution"),
        (CHECK, "entry_point"),
    ],
)
def test_tests_that_no_program_could_pass_are_an_error(tests, cause):
    with pytest.raises(UserError, match=cause):
        score(RIGHT, Task("?", extra={"test": tests}))


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_tests_get_values_but_never_a_class_that_a_program_could_alter():
    channel = Channel(list(os.pipe()), lambda value: None, None, trusts_sender=False)
    channel.send([Fraction(1, 3), 1j, Fraction])
    *values, kind = channel.receive()
    assert values == [Fraction(1, 3), 1j] and kind is not Fraction
