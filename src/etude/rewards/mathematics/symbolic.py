"""Compares expressions with math-verify. Importing this takes about a second, so it is done only when needed.

math-verify's own `parse` is not used, because it hands plain text to SymPy's `parse_expr`, which calls `eval`. Its
LaTeX parser builds expressions from a syntax tree, and does so here for numbers too. Its timeouts are not used either:
they work by signal, so only in a main thread, and they turn a slow answer into a wrong one.
"""

import functools
import math
from fractions import Fraction
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import _Latex2Sympy
from math_verify.grader import should_treat_as_complex, sympy_expr_eq

_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_DIGITS = 60
_LARGEST_EXPONENT = 100_000
_MOST_DIGITS, _MOST_DIGITS_UNDER_ROOT = 1_000_000, 1000
_MOST_TERMS = 100
_SAMPLE_DIGITS = 30
_MOST_FURTHER_BRACKETS, _HIGHEST_SOLVED_DEGREE = 8, 10


class _ExactParser(_Latex2Sympy):  # type: ignore[misc]
    def parse_number(self, text: str) -> Any:
        """Parses a number exactly.

        The library would evaluate the digits as Python, and round a decimal to six places.
        """
        digits = text.replace(",", "").replace(" ", "")
        if abs(int(digits.lower().partition("e")[2] or 0)) > _LARGEST_EXPONENT:
            raise OverflowError(text)
        return sympy.Rational(*Fraction(digits).as_integer_ratio())


def equivalent(answer: str, gold: str, tolerance: Fraction) -> bool:
    """True if two normalized texts have the same value. An irrational value may be off by `tolerance`."""
    answer = _without_doubled_brackets(answer)
    if _depth(answer) > _depth(gold) + _MOST_FURTHER_BRACKETS:  # Parsing slows down steeply with depth.
        return False
    try:
        given, expected = _parse(answer), _parse(gold)
        if _is_astronomical(given) or _is_astronomical(expected):
            return bool(given == expected)
        if _is_finite_number(given) and _is_finite_number(expected):
            return _same_number(given, expected, tolerance)
        if _terms(given) > max(_MOST_TERMS, _terms(expected)) and not _agree_at_a_point(given, expected):
            return False
        if isinstance(given, sympy.Eq) and isinstance(expected, sympy.Eq) and _is_too_hard_to_solve(given, expected):
            given, expected = given.lhs - given.rhs, expected.lhs - expected.rhs
        return bool(sympy_expr_eq(expected, given, _DIGITS, _DIGITS, allow_set_relation_comp=True))
    except Exception:  # The parser raises the base class for text that is not mathematics, which is a wrong answer.
        return False


def _without_doubled_brackets(text: str) -> str:
    """Turns each `((x))` into `(x)`."""
    opened, closing = [], {}
    for index, character in enumerate(text):
        if character == "(":
            opened.append(index)
        elif character == ")" and opened:
            closing[opened.pop()] = index
    doubled = {at for start, end in closing.items() if closing.get(start + 1) == end - 1 for at in (start, end)}
    return "".join(character for index, character in enumerate(text) if index not in doubled)


def _depth(text: str) -> int:
    return max(accumulate((character in "([") - (character in ")]") for character in text), default=0)


def _is_too_hard_to_solve(given: Any, expected: Any) -> bool:
    """True if an equation in one unknown has a high degree, above the gold one's. The library would solve it."""

    def degree(equation: Any) -> int:
        return _largest_number(power.exp for power in equation.atoms(sympy.Pow) if power.base.free_symbols)

    return len(given.free_symbols) == 1 and degree(given) > max(_HIGHEST_SOLVED_DEGREE, degree(expected))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    latex = normalize_latex(text, _NORMALIZATION)
    return _ExactParser(is_real=not should_treat_as_complex(latex)).parse(latex)


def _is_finite_number(expression: Any) -> bool:
    plain = isinstance(expression, sympy.Expr) and expression.is_number and not expression.has(sympy.UnevaluatedExpr)
    return bool(plain and not expression.has(sympy.oo, -sympy.oo))


def _same_number(given: Any, expected: Any, tolerance: Fraction) -> bool:
    """Compares two numbers by relative difference.

    math-verify's is absolute, so any two tiny numbers would be equal.
    """
    given, expected = given.doit(), expected.doit()
    if given.is_Rational and expected.is_Rational:
        return bool(given == expected)
    difference = abs((given - expected).evalf(_DIGITS))
    scale = abs(expected.evalf(_DIGITS)) if expected != 0 else 1
    return bool(difference <= max(scale / sympy.Integer(10) ** _DIGITS, sympy.Rational(*tolerance.as_integer_ratio())))


def _is_astronomical(expression: Any) -> bool:
    """True if the expression holds a huge power, factorial or sum, which would take too long to evaluate."""
    return any(map(_is_huge, _nodes(expression)))  # Inner ones come first, so each size is safe to compute.


def _is_huge(node: Any) -> bool:
    if isinstance(node, sympy.Pow):
        base, exponent = _size(node.base), _size(node.exp)
        digits = abs(sympy.log(base, 10).evalf()) if base else 0
        is_root_of_huge = 0 < exponent < 1 and digits > _MOST_DIGITS_UNDER_ROOT and not _is_exact_root(node, digits)
        return bool(is_root_of_huge or exponent > _LARGEST_EXPONENT or exponent * digits > _MOST_DIGITS)
    if isinstance(node, sympy.factorial | sympy.gamma | sympy.exp | sympy.binomial):
        return bool(min(map(_size, node.args)) > _LARGEST_EXPONENT)
    return isinstance(node, sympy.Sum | sympy.Product) and _largest_number(node.limits) > _LARGEST_EXPONENT


def _is_exact_root(root: Any, digits: Any) -> bool:
    """True if a root of a number with this many digits is whole. Any other would be simplified by factoring it."""
    if digits > 10 * _MOST_DIGITS_UNDER_ROOT:
        return False
    base, exponent = root.base.doit(), root.exp.doit()
    return bool(base.is_Integer and exponent.is_Rational and sympy.integer_nthroot(abs(base), exponent.q)[1])


def _largest_number(parts: Any) -> int:
    return int(max((_size(number) for part in parts for number in part.atoms(sympy.Number)), default=0))


def _nodes(expression: Any) -> list[Any]:
    parts = list(expression) if isinstance(expression, sympy.MatrixBase) else [expression]
    return [node for part in parts if isinstance(part, sympy.Basic) for node in sympy.postorder_traversal(part)]


def _size(expression: Any) -> Any:
    """Returns the absolute value of a finite number, and 0 for anything else."""
    size = abs(expression.evalf()) if _is_finite_number(expression) else sympy.Integer(0)
    return size if size.is_Number and size.is_finite else sympy.Integer(0)


def _terms(expression: Any) -> int:
    """Estimates how many terms an expression has once it is multiplied out, which simplifying it would do."""
    if isinstance(expression, sympy.MatrixBase):
        return max(map(_terms, expression), default=1)
    if not isinstance(expression, sympy.Basic):
        return 1
    if not expression.free_symbols and not any(power.exp.is_integer is False for power in expression.atoms(sympy.Pow)):
        return 1  # A number with no root in it is computed, not multiplied out.
    if isinstance(expression, sympy.binomial | sympy.factorial | sympy.gamma | sympy.Sum | sympy.Product):
        return max(1, _largest_number(expression.args), *map(_terms, expression.args))
    counts = [_terms(part) for part in expression.args]
    if isinstance(expression, sympy.Pow) and (power := int(_size(expression.exp))):
        # Even a lone symbol counts by its degree, since simplifying factors it.
        return math.comb(min(counts[0], _MOST_TERMS) + power, power)
    if isinstance(expression, sympy.Add):
        return sum(counts)
    return math.prod(counts) if isinstance(expression, sympy.Mul) else max(counts, default=1)


def _agree_at_a_point(given: Any, expected: Any) -> bool:
    """Tries an answer that is too large to multiply out at one point. False means that it is not the gold answer."""
    if isinstance(given, sympy.Eq) and isinstance(expected, sympy.Expr):
        given = given.rhs
    if isinstance(expected, sympy.Eq) and isinstance(given, sympy.Expr):
        expected = expected.rhs
    if not (isinstance(given, sympy.Expr) and isinstance(expected, sympy.Expr)):
        if _terms(given) <= _MOST_TERMS * _terms(expected):
            return True
        # Relations, tuples and sets may match if each large part matches some part of the gold answer.
        large = [part for part in given.args if _terms(part) > _MOST_TERMS]
        return bool(large) and all(any(_agree_at_a_point(part, gold) for gold in expected.args) for part in large)
    symbols = sorted(given.free_symbols | expected.free_symbols, key=str)
    names = sorted({str(symbol) for symbol in symbols})
    point = {symbol: sympy.Float(0.7 + 0.13 * names.index(str(symbol)), _DIGITS) for symbol in symbols}
    left, right = (side.xreplace(point).evalf(_DIGITS) for side in (given, expected))
    return bool(abs(left - right) <= (abs(right) + 1) / sympy.Integer(10) ** _SAMPLE_DIGITS)
