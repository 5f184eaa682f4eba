"""Reads CSV and TSV as spreadsheets and people write them. Every cell stays text, so "007" survives."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TextIO

from etude.config.data import DataConfig
from etude.data.columns import ANSWER_COLUMNS, REJECTED_COLUMNS, REPLY_COLUMNS, fold
from etude.data.readers.decimal_marks import decimal_mark_of, with_decimal_point
from etude.data.readers.tables import Record, find_header, known_columns, rows_of_table
from etude.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Findings, Row
from etude.errors import UserError
from etude.system.text import Readable

_ANSWERS = (*ANSWER_COLUMNS, *REPLY_COLUMNS, *REJECTED_COLUMNS, "label", "margin")
_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_NOT_A_ROW = re.compile(r"```\w*|\x1a|\|?(?: *:?-{3,}:? *\|)+(?: *:?-{3,}:? *)?")  # A fence, DOS's end mark, a rule.


@dataclass(frozen=True)
class _Table:
    path: Readable
    encoding: str
    delimiter: str
    quoted: bool = True

    def records(self) -> Iterator[Record]:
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


def read_csv_rows(path: Readable, encoding: str, config: DataConfig, findings: Findings) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    known = known_columns(config)

    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiters = [config.delimiter] if config.delimiter else [usual, *(d for d in _DELIMITERS if d != usual)]
    tables = [_Table(path, encoding, delimiter) for delimiter in delimiters]
    table, (_, header_line) = max(((t, find_header(t, known)) for t in tables), key=lambda found: found[1][0])
    if table.delimiter == "\t" and not _quotes_are_balanced(table):
        table = replace(table, quoted=False)
        findings.warnings.append("its quotes do not enclose whole cells, so they were read as part of the text.")
    if table.delimiter != usual:
        findings.notes.append(f"cells are separated by {_DELIMITERS.get(table.delimiter, repr(table.delimiter))}")

    mark: str | None = config.decimal or "point"
    rows = partial(rows_of_table, path, table, header_line, known)
    # Spreadsheets separate cells with semicolons wherever numbers are written with a decimal comma.
    if table.delimiter == ";" and not config.decimal:
        mark = decimal_mark_of(row.columns[name] for row in rows(Findings()) for name in _answer_columns(row, config))
    for row in rows(findings):
        for name in _answer_columns(row, config) if mark != "point" else ():
            if (number := with_decimal_point(cell := row.columns[name])) == cell:
                continue
            if mark is None:
                raise UserError(
                    f"{path}, {row.place}: {cell} is {number} if this file has decimal commas, and its other "
                    "answers do not settle that. Set data.decimal to comma or point."
                )
            row.columns[name] = number
            findings.row_notes.add("{rows}: a number was read with a decimal comma, as in 2,5 for 2.5", row)
        yield row


def _answer_columns(row: Row, config: DataConfig) -> list[str]:
    return [name for name in row.columns if fold(name) in (*_ANSWERS, fold(config.answer_key or "answer"))]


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
