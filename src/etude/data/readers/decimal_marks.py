"""Reads answers in a table that may have been saved with decimal commas, where `1.000` is a thousand."""

import re
from collections.abc import Iterable
from typing import Literal

_UNIT = r"(?:[eE][-+]?\d+)?(?:\s?[%€$£]|\s[^\W\d]{1,4})?"
_WITH_COMMA = re.compile(rf"[-+−]?(?:\d+|[1-9]\d{{0,2}}(?:[.\s]\d{{3}})+)(?:,\d+)?{_UNIT}")
_WITH_POINT = re.compile(rf"[-+−]?(?:\d+|[1-9]\d{{0,2}}(?:[,\s]\d{{3}})+)(?:\.\d+)?{_UNIT}")
_LIST = re.compile(r"-?\d+(?:,-?\d+){2,}")


def decimal_mark_of(answers: Iterable[str]) -> Literal["point", "comma"] | None:
    """Returns the decimal mark that the answers show, or None if they show neither or both."""
    comma = point = lists = False
    for answer in answers:
        with_comma, with_point = bool(_WITH_COMMA.fullmatch(answer)), bool(_WITH_POINT.fullmatch(answer))
        comma |= with_comma and not with_point
        point |= with_point and not with_comma
        lists |= bool(_LIST.fullmatch(answer))  # beside 1,2,3 the answer 1,2 may be a list too
    return "comma" if comma and not (point or lists) else "point" if point and not comma else None


def with_decimal_point(cell: str) -> str:
    """Rewrites a number such as `1.000,5` as `1000.5`, and leaves any other text."""
    if not _WITH_COMMA.fullmatch(cell) or not re.search("[.,]", cell):
        return cell
    return re.sub(r"[.\s](?=\d)", "", cell).replace(",", ".")
