"""Reads answers in a table that may have been saved with decimal commas, where `1.000` is a thousand."""

import re
from collections.abc import Iterable
from typing import Literal

from etude.data.readers.tables import Record

_WITH_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+)(?:,\d+)?(?: ?%)?")
_WITH_POINT = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[, \u00a0\u202f]\d{3})+)(?:\.\d+)?(?: ?%)?")
_LIST = re.compile(r"-?\d+(?:,-?\d+){2,}")


def decimal_mark_of(records: Iterable[Record]) -> Literal["point", "comma"] | None:
    """Returns the decimal mark that the table's numbers show, or None if they show neither or both."""
    shown: set[Literal["point", "comma"]] = set()
    for cell in (cell for _, cells in records for cell in cells if len(cell) < 40):
        comma, point = _WITH_COMMA.fullmatch(cell), _WITH_POINT.fullmatch(cell) or _LIST.fullmatch(cell)
        if bool(comma) != bool(point):
            shown.add("comma" if comma else "point")
    return shown.pop() if len(shown) == 1 else None


def with_decimal_point(cell: str) -> str:
    """Rewrites a number such as `1.000,5` as `1000.5`, and leaves any other text."""
    if not _WITH_COMMA.fullmatch(cell) or not re.search("[.,]", cell):
        return cell
    return re.sub(r"[.\s](?=\d)", "", cell).replace(",", ".")
