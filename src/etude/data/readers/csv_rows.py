"""Reads CSV and TSV as spreadsheets and people write them. Every cell stays text, so "007" survives."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO, TypeAlias

from etude.config.data import DataConfig
from etude.data.columns import ANSWER_COLUMNS, FALLBACK_PROMPT_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, fold
from etude.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Findings, Row
from etude.errors import UserError
from etude.system.text import count_of

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_HEADER_SEARCH_ROWS = 50
_NOT_A_ROW = re.compile(r"```\w*|\x1a|\|?(?: *:?-{3,}:? *\|)+(?: *:?-{3,}:? *)?")  # A fence, DOS's end mark, a rule.
_TOTAL = re.compile(r"(?:grand )?totals?:?", re.IGNORECASE)

_Record: TypeAlias = tuple[int, list[str]]


@dataclass(frozen=True)
class _Table:
    path: Path
    encoding: str
    delimiter: str
    quoted: bool = True

    def records(self) -> Iterator[_Record]:
        """Yields each non-empty row as the line that it starts on and its cells."""
        with self.path.open(encoding=self.encoding) as file:
            quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
            reader = csv.reader(
                _bounded_lines(file), delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=True
            )
            line = 1
            try:
                for raw in reader:
                    # Space round a cell is padding, except in text of several lines, where it may be indentation.
                    cells = [cell if "\n" in cell else cell.strip() for cell in raw]
                    if any(cells) and not _NOT_A_ROW.fullmatch(self.delimiter.join(cells)):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                problem = 'a quote is not closed where its cell ends. Close it, and write a quote inside a cell as "".'
                raise UserError(
                    f"{self.path}, line {line}: {TOO_LARGE if 'limit' in str(error) else problem}"
                ) from None


def _bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise csv.Error("over the limit")
        yield line.lstrip("\ufeff")


def read_csv_rows(path: Path, encoding: str, config: DataConfig, findings: Findings) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    keys = [key for key in (config.prompt_key, config.answer_key) if key]
    known = {*PROMPT_COLUMNS, *FALLBACK_PROMPT_COLUMNS, *ANSWER_COLUMNS, *REPLY_COLUMNS}
    known |= {fold(name) for key in keys for name in (key, key.partition(".")[0])}

    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiters = [config.delimiter] if config.delimiter else [usual, *(d for d in _DELIMITERS if d != usual)]
    tables = [_Table(path, encoding, delimiter) for delimiter in delimiters]
    table, (_, header_line) = max(((t, _find_header(t, known)) for t in tables), key=lambda found: found[1][0])
    if table.delimiter == "\t" and not _quotes_are_balanced(table):
        table = replace(table, quoted=False)
        findings.warnings.append("its quotes do not enclose whole cells, so they were read as part of the text.")
    if table.delimiter != usual:
        findings.notes.append(f"cells are separated by {_DELIMITERS.get(table.delimiter, repr(table.delimiter))}")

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
            if len(cells) < needed or any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: the row has {count_of(len(cells), 'cell')}, but the header has "
                    f"{len(header)}. Put quotes round text that holds {table.delimiter!r} or a line break, "
                    "or remove the line."
                )
            yield Row(_columns(path, line, header, cells), str(line), f"line {line}", untyped=True)


def _without_total(records: Iterator[_Record], findings: Findings) -> Iterator[_Record]:
    last = None
    for record in records:
        if last:
            yield last
        last = record
    if last and _TOTAL.fullmatch(next(filter(None, last[1]))):
        findings.warnings.append(f"line {last[0]} was skipped as a row of totals. If it is a task, move it up.")
    elif last:
        yield last


def _find_header(table: _Table, known: set[str]) -> tuple[tuple[int, int], int]:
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


def _quotes_are_balanced(table: _Table) -> bool:
    """True if the file parses with CSV quoting.

    Spreadsheets quote the cells of a TSV as in CSV, but scripts join cells with tabs and leave quotes as they are.
    """
    try:
        for _ in table.records():
            pass
    except UserError:
        return False
    return True


def _checked_header(path: Path, line: int, cells: list[str]) -> list[str]:
    seen = set()
    for name in filter(None, cells):
        if fold(name) in seen:
            raise UserError(f"{path}, line {line}: two columns are called {name[:80]!r}. Rename one.")
        seen.add(fold(name))
    return cells


def _columns(path: Path, line: int, header: list[str], cells: list[str]) -> dict[str, str]:
    columns = {}
    for index, name in enumerate(header):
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
