"""Decodes text files as people save them: with a byte-order mark, as UTF-16 or Windows-1252, with any line ends."""

import codecs
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from etude.errors import UserError

_CHUNK_BYTES = 1 << 20
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook, not text. Unpack it, or end its name with .xlsx",
    b"\xd0\xcf\x11\xe0": "an Office document, not text. Save it as CSV or plain text",
    b"\x1f\x8b": "compressed with gzip. Unpack it, or if it holds rows, end its name with .gz",
    b"PAR1\x15": "a Parquet file, not text. End its name with .parquet",
    b"{\\rtf": "rich text. Save it as plain text",
}
HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Readable(Protocol):
    """A file that opens as a `Path` does."""

    @property
    def suffix(self) -> str: ...

    def open(self, mode: Any = "r", *, encoding: str | None = None) -> AbstractContextManager[Any]: ...


@dataclass(frozen=True)
class Encoding:
    name: str
    """This is the codec to pass to `open`, whose default newline handling then reads any line ends."""
    guessed: bool = False


def read_text(path: Path) -> str:
    """Returns the whole file's text, without a byte-order mark and with every line ending in a line feed."""
    try:
        return path.read_text(detect_encoding(path).name)
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> UserError:
    if isinstance(error, FileNotFoundError):
        return UserError(f"{path} does not exist. Check the path.")
    return UserError(f"{path} cannot be read: {error.strerror or error}. Check the path and its permissions.")


def detect_encoding(path: Readable, legacy: str | None = None, remedy: str = "Save it as UTF-8.") -> Encoding:
    """Returns an encoding in which the whole file decodes, or raises `UserError` naming the first bad line.

    `legacy` is the encoding to use if the file is not Unicode.
    """
    with path.open("rb") as file:
        head = file.read(4096)
    for magic, description in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {description}.")

    if declared := _declared_encoding(head):
        if line := _first_bad_line(path, declared):
            name = declared.removesuffix("-sig").upper()
            raise UserError(f"{path}, line {line}: the file begins as {name}, but this line is not. Save it again.")
        return Encoding(declared)
    if not (line := _first_bad_line(path, "utf-8")):
        return Encoding("utf-8")
    if legacy:
        if line := _first_bad_line(path, legacy):
            raise UserError(f"{path}, line {line}: this is neither UTF-8 nor {legacy}. {remedy}")
        return Encoding(legacy)
    if _looks_western(path) and not _first_bad_line(path, "cp1252"):
        return Encoding("cp1252", guessed=True)
    raise UserError(f"{path}, line {line}: this is not UTF-8; the file mixes encodings or has an unknown one. {remedy}")


def _declared_encoding(head: bytes) -> str | None:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    # UTF-16 without a mark gives itself away: ASCII characters leave every other byte zero.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 10, 4 * min(even, odd), 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _chunks(path: Readable) -> Iterator[bytes]:
    """Yields the file in chunks that end at a line's end, unless the line is very long."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk + file.readline(_CHUNK_BYTES)


def _first_bad_line(path: Readable, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:  # A codec that wants a byte-order mark and found none.
        return line
    return None


def _looks_western(path: Readable) -> bool:
    """True if the file looks like Western European text.

    Windows-1252 decodes nearly anything, so other scripts and files that are partly UTF-8 must be ruled out.
    """
    high = in_runs = 0
    for chunk in _chunks(path):
        for line in chunk.splitlines():
            if line.isascii():
                continue
            if line.decode("utf-8", "ignore").encode() == line:
                return False
            # Western accents stand alone or in pairs. Cyrillic, Greek and CJK fill whole words with high bytes.
            runs = re.findall(rb"[\x80-\x9f\xa1-\xff]+", line)
            high += sum(map(len, runs))
            in_runs += sum(len(run) for run in runs if len(run) > 3 and len(set(run)) > 2)
    return in_runs <= 0.3 * high


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
