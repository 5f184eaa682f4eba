"""Reads one sheet of an Excel workbook. Its cells become text, as they would in a CSV file."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from etude.config.data import DataConfig
from etude.data.readers.tables import Record, find_header, known_columns, rows_of_table
from etude.data.rows import Findings, Row
from etude.errors import UserError

MAX_UNPACKED_BYTES = 1 << 30


def sheets_in(path: Path) -> dict[str, bool]:
    """Maps the name of each visible sheet that holds anything to whether it has a column that Etude knows."""
    known = known_columns(DataConfig())
    with _workbook(path) as book:
        filled = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and any(_records(sheet)))
        return {sheet.title: find_header(_Sheet(sheet), known)[0][0] > 0 for sheet in filled}


def read_excel_rows(path: Path, sheet: str, config: DataConfig, findings: Findings) -> Iterator[Row]:
    with _workbook(path) as book:
        if others := [other.title for other in book.worksheets if other.title != sheet and any(_records(other))]:
            findings.notes.append(f"rows are from the sheet {sheet}, and none from {', '.join(others)}")
        table, known = _Sheet(book[sheet]), known_columns(config)
        yield from rows_of_table(path, table, find_header(table, known)[1], known, findings)


@dataclass(frozen=True)
class _Sheet:
    sheet: Any
    delimiter = None

    def records(self) -> Iterator[Record]:
        return _records(self.sheet)


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than 1 GB, which is the limit. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # they concern styles and extensions, which are not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield book
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:  # XML's errors are syntax errors
        raise UserError(f"{path} cannot be read as an Excel workbook: {error}. Save it again, or as CSV.") from None


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some writers state a size that is too small
    for line, row in enumerate(sheet.iter_rows(), start=1):
        if any(cells := [_text(cell) for cell in row]):
            yield line, cells


def _text(cell: Any) -> str:
    """Returns a cell's full value, with the percent sign or the leading zeros that its format shows."""
    value = cell.value
    if value is None or isinstance(value, str):
        text = (value or "").replace("_x000D_", "").replace("\r\n", "\n")
        return text if "\n" in text else text.strip()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        if cell.number_format.lower() in ("d-mmm", "dd-mmm"):  # Excel turns a typed 1/2 into such a date
            return f"{value.day}-{value:%b}"
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    form: str = cell.number_format
    percent = form.endswith("%")
    # Excel keeps 15 digits, and any further ones are rounding error.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}") * (100 if percent else 1)
    text = format(number.normalize(), "f") + "%" * percent
    return text.zfill(len(form)) if re.fullmatch("0+", form) else text
