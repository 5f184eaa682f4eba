"""Opens files, folders and hub data sets behind one interface: a name, a content hash, and rows."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from etude.config.data import DataConfig
from etude.data.readers.compressed import OPENERS, CompressedFile, content_suffix
from etude.data.readers.csv_rows import read_csv_rows
from etude.data.readers.excel_rows import read_excel_rows
from etude.data.readers.json_rows import read_json_rows
from etude.data.readers.locations import ARROW_SUFFIXES, CSV_SUFFIXES, EXCEL_SUFFIXES, TEXT_SUFFIX, HubId, LocalData
from etude.data.readers.splits import choose_split
from etude.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Findings, Row
from etude.errors import UserError
from etude.system.text import Readable, detect_encoding, unreadable

_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')


@dataclass(frozen=True)
class RowSource:
    name: str
    """Reports and task ids use this short name."""
    address: str
    """Error messages use this full path or hub id."""
    digest: str
    rows: Callable[[Findings], Iterator[Row]]
    folder: Path | None = None
    """This folder holds the source's files. It is None for a hub data set."""

    def describe(self, row: Row) -> str:
        return f"{self.address}{'/' if row.part else ', '}{row.where}"


def open_source(location: LocalData | HubId, name: str, config: DataConfig, validation: bool) -> RowSource:
    if isinstance(location, HubId):
        return _open_hub(location, name, validation)
    parts = [file.relative_to(location.path).as_posix() if location.in_folder else "" for file in location.files]

    def rows(findings: Findings) -> Iterator[Row]:
        for file, part in zip(location.files, parts, strict=True):
            row = None
            for row in _read_file(file, location.sheets.get(file, ""), config, findings):
                row.part = part
                yield row
            if row is None:
                findings.warnings.append(f"{part} has no rows. Check that it was written or downloaded in full.")

    folder = location.path if location.in_folder else location.path.parent
    return RowSource(
        name, str(location.path), _digest(location.files, [*parts, *location.sheets.values()]), rows, folder
    )


def _open_hub(location: HubId, name: str, validation: bool) -> RowSource:
    from etude.data.readers.arrow_rows import HubData

    hub = HubData(location.repository, location.subset, location.split)
    split = location.split or choose_split(name, hub.splits, validation)
    name = name if location.split else f"{name}@{split}"
    return RowSource(name, name, _digest(hub.files(split), [split]), lambda _: hub.rows(split))


def _read_file(file: Path, sheet: str, config: DataConfig, findings: Findings) -> Iterator[Row]:
    if file.suffix.lower() in EXCEL_SUFFIXES:
        return read_excel_rows(file, sheet, config, findings)
    if file.suffix.lower() in ARROW_SUFFIXES:
        from etude.data.readers.arrow_rows import read_arrow_rows

        return read_arrow_rows(file)
    path: Readable = CompressedFile(file) if file.suffix.lower() in OPENERS else file
    encoding = detect_encoding(path, config.encoding, "Save it as UTF-8, or set data.encoding.")
    if encoding.guessed:
        findings.warnings.append("not UTF-8, so read as Windows-1252. If accents look wrong, set data.encoding.")
    with path.open(encoding=encoding.name) as text:
        holds_json = _JSON_START.match(text.read(256))
    if path.suffix.lower() in CSV_SUFFIXES and not holds_json:
        return read_csv_rows(path, encoding.name, config, findings)
    if path.suffix.lower() == TEXT_SUFFIX and not holds_json:
        return _read_lines(file, encoding.name)
    return read_json_rows(path, encoding.name)


def _read_lines(file: Path, encoding: str) -> Iterator[Row]:
    """Yields each line of a text file as a row's `text`, as `datasets` does."""
    with file.open(encoding=encoding) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{file}, line {number}: {TOO_LARGE}")
            yield Row({"text": line.removesuffix("\n")}, str(number), f"line {number}")


def _digest(files: Iterable[Path], labels: list[str]) -> str:
    digest = hashlib.sha256(ascii(labels).encode())
    for path in files:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            digest.update((content_suffix(path) + path.suffix).lower().encode())
        except OSError as error:
            raise unreadable(path, error) from None
    return digest.hexdigest()
