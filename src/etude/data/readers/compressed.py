"""Opens a compressed text file as if it were the file inside it."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.errors import UserError


def _open_zstandard(path: Path) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(path, compression="zstd"))


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def content_suffix(path: Path) -> str:
    """Returns the suffix that says how a file's rows are written. For a bare `rows.zst`, that is JSON Lines."""
    suffix = path.suffix.lower()
    return (Path(path.stem).suffix.lower() or ".jsonl") if suffix in OPENERS else suffix


@dataclass(frozen=True)
class CompressedFile:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return content_suffix(self.path)

    @contextmanager
    def open(self, mode: str = "r", *, encoding: str | None = None) -> Iterator[Any]:
        try:
            with OPENERS[self.path.suffix.lower()](self.path) as file:
                yield file if mode == "rb" else io.TextIOWrapper(file, encoding)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = str(error).rstrip(".")
            raise UserError(f"{self.path} cannot be unpacked: {cause}. Download or write it again.") from None
