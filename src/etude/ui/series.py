"""Reads a run's metrics as columns. Each read parses only the lines added since the last."""

import io
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from etude.runs.folder import parse_metrics

Curve: TypeAlias = NDArray[np.float64]
"""One metric as [2, points]: a row of steps, and a row of values."""

_CHECKED_BYTES = 256


def read_curves(file: Path) -> dict[str, Curve]:
    return _reader(file).curves()


class _Reader:
    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        self._curves: dict[str, Curve] = {}
        self._offset, self._last_read = 0, b""

    def curves(self) -> dict[str, Curve]:
        with self._lock, suppress(FileNotFoundError), self._file.open("rb") as file:
            file.seek(self._offset - len(self._last_read))
            if file.read(len(self._last_read)) != self._last_read:  # a resume has truncated the file
                self._curves, self._offset, self._last_read = {}, file.seek(0), b""
            added = file.read()
            if whole := added[: added.rfind(b"\n") + 1]:
                for name, curve in _parse(whole):
                    self._curves[name] = np.hstack([self._curves[name], curve]) if name in self._curves else curve
                self._offset, self._last_read = self._offset + len(whole), whole[-_CHECKED_BYTES:]
            return dict(self._curves)
        return {}


_reader = lru_cache(maxsize=32)(_Reader)


def _parse(lines: bytes) -> Iterator[tuple[str, Curve]]:
    try:
        table = pyarrow.json.read_json(io.BytesIO(lines))
        columns = {name: table[name].cast(pa.float64()).to_numpy() for name in {"step", *table.column_names}}
    except (pa.ArrowException, KeyError):  # a line is damaged, so use the slower parser, which skips it
        sound = parse_metrics(lines)
        names = {"step", *(name for line in sound for name in line)}
        columns = {name: np.array([line.get(name, np.nan) for line in sound], dtype=np.float64) for name in names}
    steps = columns.pop("step")
    for name, values in columns.items():
        if (measured := np.isfinite(values) & np.isfinite(steps)).any():
            yield name, np.stack([steps[measured], values[measured]])
