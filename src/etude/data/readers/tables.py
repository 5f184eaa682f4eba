"""Turns a table of text cells into rows, as for CSV or a workbook: it finds the header, and skips titles and totals."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Protocol, TypeAlias

from etude.config.data import DataConfig
from etude.data.columns import ANSWER_COLUMNS, FALLBACK_PROMPT_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, fold
from etude.data.rows import Findings, Row
from etude.errors import UserError
from etude.system.text import count_of

_HEADER_SEARCH_ROWS = 50
_TOTAL = re.compile(r"(?:grand )?totals?:?", re.IGNORECASE)

Record: TypeAlias = tuple[int, list[str]]
"""The line that a row starts on, and its cells."""


class Table(Protocol):
    @property
    def delimiter(self) -> str | None:
        """The character between cells, or None for a workbook."""

    def records(self) -> Iterator[Record]: ...


def known_columns(config: DataConfig) -> set[str]:
    keys = [key for key in (config.prompt_key, config.answer_key) if key]
    known = {*PROMPT_COLUMNS, *FALLBACK_PROMPT_COLUMNS, *ANSWER_COLUMNS, *REPLY_COLUMNS}
    return known | {fold(name) for key in keys for name in (key, key.partition(".")[0])}


def rows_of_table(path: object, table: Table, header_line: int, known: set[str], findings: Findings) -> Iterator[Row]:
    header: list[str] = []
    needed = 0
    for line, cells in _without_total(table.records(), findings):
        if line < header_line:
            continue
        if not header:
            header = _checked_header(path, line, cells)
            needed = max((index + 1 for index, name in enumerate(header) if fold(name) in known), default=1)
            needed = max(needed, min(2, sum(map(bool, header))))
            if line > 1:
                findings.notes.append(f"the header is on line {line}; the lines above it were skipped")
        elif cells != header:  # Concatenated files repeat the header.
            if table.delimiter and (len(cells) < needed or any(cells[len(header) :])):
                raise UserError(
                    f"{path}, line {line}: the row has {count_of(len(cells), 'cell')}, but the header has "
                    f"{len(header)}. Put quotes round text that holds {table.delimiter!r} or a line break, "
                    "or remove the line."
                )
            yield Row(_columns(path, line, header, cells), str(line), f"line {line}", untyped=True)


def _without_total(records: Iterator[Record], findings: Findings) -> Iterator[Record]:
    last = None
    for record in records:
        if last:
            yield last
        last = record
    if last and _TOTAL.fullmatch(next(filter(None, last[1]))):
        findings.warnings.append(f"line {last[0]} was skipped as a row of totals. If it is a task, move it up.")
    elif last:
        yield last


def find_header(table: Table, known: set[str]) -> tuple[tuple[int, int], int]:
    """Finds the row that looks most like a header, since titles may come above it.

    Returns its score, as (known names, filled cells), and its line.
    """
    best, best_line, widest = (0, 0), 1, 0
    with suppress(UserError):  # Under a wrong delimiter, quotes look broken.
        for line, cells in islice(table.records(), _HEADER_SEARCH_ROWS):
            names = {fold(cell) for cell in cells if 0 < len(cell) < 200}
            width = sum(map(bool, cells))
            matches = len(names & known)
            # Below a row as wide as itself, one familiar word is more likely a value than a column's name.
            plausible = width > widest or matches > 1 or matches == width
            # A title such as "Question", or group names above the header, are familiar too, but narrower.
            outranks = matches > best[0] or (matches == best[0] and width > best[1] and best[1] <= max(matches, 1))
            if plausible and outranks:
                best, best_line = (matches, width), line
            widest = max(widest, width)
    return best, best_line


def _checked_header(path: object, line: int, cells: list[str]) -> list[str]:
    seen = set()
    for name in filter(None, cells):
        if fold(name) in seen:
            raise UserError(f"{path}, line {line}: two columns are called {name[:80]!r}. Rename one.")
        seen.add(fold(name))
    return cells


def _columns(path: object, line: int, header: list[str], cells: list[str]) -> dict[str, str]:
    columns = {}
    for index, name in enumerate(header + [""] * (len(cells) - len(header))):
        cell = cells[index] if index < len(cells) else ""
        if name:
            columns[name] = cell
        elif cell and not any(header[index:]):
            raise UserError(
                f"{path}, line {line}: cell {index + 1} has no name in the header. "
                "Name the column, or put quotes round text that holds the separator."
            )
        elif cell:  # Such as the index that pandas writes first.
            columns[f"column_{index + 1}"] = cell
    return columns
