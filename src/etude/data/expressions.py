"""Parses and evaluates small arithmetic expressions. A model writes them, so no code is run and sizes are bounded."""

import re
from fractions import Fraction

from etude.types import Task

MAX_CHARACTERS, MAX_OPERATORS, MAX_DIGITS, MAX_ANSWER = 80, 7, 6, 10**9
_TOKEN = re.compile(r"[0-9]+|\S")
_SIGNS = str.maketrans({"×": "*", "x": "*", "·": "*", "÷": "/", "−": "-"})


def expression_task(text: str) -> Task:
    """Returns the task of evaluating an expression, or raises `ValueError` if its value is not a whole number.

    Spacing is normalized, so that two spellings give the same task.
    """
    value, tokens = value_of(text), _tokens(text)
    if value.denominator != 1 or abs(value) > MAX_ANSWER:
        raise ValueError("its value is not a whole number of a usable size")
    spaced = " ".join(tokens).replace("( ", "(").replace(" )", ")")
    return Task(f"What is {spaced}?", str(value), extra={"expression": spaced})


def value_of(text: str) -> Fraction:
    """Evaluates whole numbers joined by + - * / and brackets, with at least one operator. Raises `ValueError`."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError("it is too long")
    rest = _tokens(text)[::-1]
    if not 1 <= sum(token in "+-*/" for token in rest) <= MAX_OPERATORS:
        raise ValueError(f"it must have 1 to {MAX_OPERATORS} operators")
    value = _sum(rest)
    if rest:
        raise ValueError(f"{rest[-1]} is out of place")
    return value


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.translate(_SIGNS))


def _sum(rest: list[str]) -> Fraction:
    value = _product(rest)
    while rest and rest[-1] in "+-":
        sign = 1 if rest.pop() == "+" else -1
        value += sign * _product(rest)
    return value


def _product(rest: list[str]) -> Fraction:
    value = _operand(rest)
    while rest and rest[-1] in "*/":
        divides, operand = rest.pop() == "/", _operand(rest)
        if divides and not operand:
            raise ValueError("it divides by 0")
        value = value / operand if divides else value * operand
    return value


def _operand(rest: list[str]) -> Fraction:
    token = rest.pop() if rest else "the end"
    if token == "(":
        value = _sum(rest)
        if not rest or rest.pop() != ")":
            raise ValueError("a bracket is not closed")
        return value
    if not (token.isascii() and token.isdecimal() and len(token) <= MAX_DIGITS and token == str(int(token))):
        raise ValueError(f"{token} stands where a number should")
    return Fraction(int(token))
