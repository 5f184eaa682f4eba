"""Writes numbers briefly, but with enough digits to tell apart those that are shown together."""

import math
from collections.abc import Iterable
from typing import Any

_FEWEST, _MOST = 3, 12


def number(value: Any, digits: int = _FEWEST) -> str:
    """Returns `value` with that many significant digits, or with more if its whole part has more."""
    if not isinstance(value, int | float):
        return "none"
    if 100 <= abs(value) < 1e9:
        text = f"{value:,.{max(digits - 1 - _magnitude(value), int(abs(value) < 1000))}f}"
        return text.rstrip("0").removesuffix(".") if "." in text else text
    return f"{value + 0.0:.{digits}g}"


def digits_for_range(values: Iterable[Any]) -> int:
    """Returns the significant digits that divide the range of the values into ten parts or more."""
    distinct = _distinct(values)
    if len(distinct) < 2 or not math.isfinite(spread := max(distinct) - min(distinct)):
        return _FEWEST
    return max(_FEWEST, min(_MOST, 2 + _magnitude(max(map(abs, distinct))) - _magnitude(spread)))


def digits_to_tell_apart(values: Iterable[Any], fewest: int = _FEWEST) -> int:
    """Returns the fewest significant digits with which no two different values look the same."""
    distinct = _distinct(values)
    enough = (n for n in range(fewest, _MOST) if len({number(value, n) for value in distinct}) == len(distinct))
    return next(enough, _MOST)


def _distinct(values: Iterable[Any]) -> set[float]:
    """Returns the finite numbers among the values. Those that differ only by rounding count as one."""
    return {float(f"{value:.{_MOST}g}") for value in values if isinstance(value, int | float) and math.isfinite(value)}


def _magnitude(value: float) -> int:
    return math.floor(math.log10(abs(value)))
