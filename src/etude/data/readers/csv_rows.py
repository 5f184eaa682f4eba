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
from etude.system.text import Readable
from etude.data.readers.tables import Record, find_header, known_columns, rows_of_table
from etude.data.readers.decimal_marks import decimal_mark_of, with_decimal_point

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

    rows = rows_of_table(path, table, header_line, known, findings)
    # Spreadsheets separate cells with semicolons wherever numbers are written with a decimal comma.
    mark = config.decimal or (decimal_mark_of(table.records()) if table.delimiter == ";" else "point")
    answers = {*ANSWER_COLUMNS, *REPLY_COLUMNS, "label", "margin", fold(config.answer_key or "answer")}
    for row in rows:
        for name, cell in row.columns.items() if mark != "point" else ():
            if fold(name) in answers and (number := with_decimal_point(cell)) != cell:
                if mark is None:
                    raise UserError(
                        f"{path}, {row.place}: {cell} is {number} if this file has decimal commas, and its other "
                        "numbers do not settle that. Set data.decimal to comma or point."
                    )
                row.columns[name] = number
                findings.row_notes.add("{rows}: the answer was read with a decimal comma, as in 2,5 for 2.5", row)
        yield row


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
