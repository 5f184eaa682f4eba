"""Compares expressions with math-verify. Importing this takes about a second, so it is done only when needed.

math-verify's own `parse` is not used, because it hands plain text to SymPy's `parse_expr`, which calls `eval`. Its
LaTeX parser builds expressions from a syntax tree, and does so here for numbers too. Its timeouts are not used either:
they work by signal, so only in a main thread, and they turn a slow answer into a wrong one.
"""

import functools
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import _Latex2Sympy
from math_verify.grader import should_treat_as_complex, sympy_expr_eq

_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_DIGITS = 60
_LARGEST_EXPONENT = 100_000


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
    try:
        given, expected = _parse(answer), _parse(gold)
        if _is_astronomical(given) or _is_astronomical(expected):
            return bool(given == expected)
        if _is_finite_number(given) and _is_finite_number(expected):
            return _same_number(given, expected, tolerance)
        return bool(sympy_expr_eq(expected, given, _DIGITS, _DIGITS, allow_set_relation_comp=True))
    except Exception:  # The parser raises the base class for text that is not mathematics, which is a wrong answer.
        return False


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
    """True if the expression holds a huge power or factorial, which would take too long to evaluate."""
    if not isinstance(expression, sympy.Basic):
        return False
    for node in sympy.postorder_traversal(expression):  # Inner ones first, so each size is safe to compute.
        if isinstance(node, sympy.Pow | sympy.factorial):
            size = node.args[-1]
            if size.is_number and abs(size.evalf()) > _LARGEST_EXPONENT:
                return True
    return False
