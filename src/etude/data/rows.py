"""Defines the rows that every reader yields, and the limits that all readers share."""

from dataclasses import dataclass, field
from typing import Any

MAX_ROW_CHARACTERS = 1 << 26
MAX_NESTING = 100

TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Shorten or remove it."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep, which is the limit. Flatten or remove it."


@dataclass(slots=True)
class Row:
    columns: dict[str, Any]
    key: str
    """The key is unique in the file: the line number, or the row number in a format without lines."""
    place: str
    """Messages show this location, such as `line 12`."""
    part: str = ""
    """This names the row's file when the data is a folder."""
    untyped: bool = False
    """True for a row from CSV or TSV, where a number cannot be told from text that spells it."""

    @property
    def where(self) -> str:
        return f"{self.part}, {self.place}" if self.part else self.place


class RowError(Exception):
    """Raised for a broken row. The code that catches it adds the file and the line to the message."""


@dataclass
class RowCounts:
    """Counts the rows that each description applies to, and remembers the first. Descriptions contain `{rows}`."""

    entries: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, description: str, row: Row) -> None:
        count, first = self.entries.get(description) or (0, row.where)
        self.entries[description] = (count + 1, first)

    def lines(self) -> list[str]:
        return [
            description.replace("{rows}", f"1 row ({first})" if count == 1 else f"{count:,} rows (first: {first})")
            for description, (count, first) in self.entries.items()
        ]


@dataclass
class Findings:
    """Collects the notes and warnings about one file.

    None of them names the file, because the cached result may be reused for a copy under another name.
    """

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    row_notes: RowCounts = field(default_factory=RowCounts)
    row_warnings: RowCounts = field(default_factory=RowCounts)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True
