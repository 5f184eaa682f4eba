"""Saves the data sets and lists of rows in a config's `data` section as files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.api.objects.saved_inputs import SavedInputs
from etude.errors import UserError

FILE_KEYS = {"train_files": "train", "val_files": "validation"}
"""Maps each setting that may hold rows to the name of the file that they are saved as."""


def holds_rows(data: Any) -> bool:
    """True if a `data` section has rows where it would name a file."""
    return isinstance(data, dict) and any(
        _is_rows(_content(one)) for key in FILE_KEYS for one in _entries(data.get(key))
    )


def with_rows_saved(data: Any, inputs: SavedInputs) -> Any:
    """Returns a `data` section with a file's path in the place of each set of rows."""
    if not holds_rows(data):
        return data
    saved = dict(data)
    for key, name in FILE_KEYS.items():
        saved[key] = entries = _entries(data.get(key))
        for index, entry in enumerate(entries):
            if _is_rows(rows := _content(entry)):
                path = _save(rows, f"data.{key}", f"{name}-{index + 1}" if len(entries) > 1 else name, inputs)
                entries[index] = path if rows is entry else entry | {"path": path}
    return saved


def _names_a_file(entry: Any) -> bool:
    return isinstance(entry, dict) and "path" in entry and entry.keys() <= {"path", "weight"}


def _entries(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) and not _is_rows(value) else [value]


def _content(entry: Any) -> Any:
    return entry["path"] if _names_a_file(entry) else entry


def _is_rows(value: Any) -> bool:
    """True for a list of rows, a table of `datasets`, pandas or Arrow, or a dictionary of such tables."""
    if isinstance(value, list):  # a mistyped key beside a path is left for the config's own message
        return bool(value) and all(isinstance(row, dict) and not ("path" in row and len(row) <= 2) for row in value)
    if isinstance(value, dict):
        return bool(value) and not _names_a_file(value) and all(map(_is_table, value.values()))
    return _is_table(value)


def _is_table(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] in ("datasets", "pandas", "pyarrow") for kind in type(value).__mro__)


def _save(rows: Any, key: str, name: str, inputs: SavedInputs) -> str:
    if isinstance(rows, dict):
        raise UserError(f"{key} is given several splits. Choose one of: {', '.join(map(str, rows))}.")
    if not hasattr(rows, "__len__"):
        raise UserError(f"{key} is given a stream, and rows are read more than once. Give list(rows.take(N)).")
    if hasattr(rows, "with_format") and rows.format["type"] == "custom":
        rows = list(rows)  # the stored table lacks what `set_transform` adds

    def write(folder: Path) -> None:
        try:
            _write_list(rows, folder / name) if isinstance(rows, list) else _write_table(rows, folder / name)
        except (TypeError, ValueError, NotImplementedError, AttributeError) as error:  # Arrow's errors are of these
            raise UserError(f"{key}: the rows cannot be saved as a table: {str(error)[:300]}") from None

    return str(next(inputs.save(name, write).glob(f"{name}.*")))


def _write_list(rows: Sequence[Mapping[str, Any]], stem: Path) -> None:
    """Writes JSON Lines, in which a column may mix types, or else a table, which can hold images."""
    try:
        text = "".join(json.dumps(row, default=_as_plain) + "\n" for row in rows)
    except TypeError:
        import datasets

        names = dict.fromkeys(name for row in rows for name in row)
        _write_table(datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}), stem)
    else:
        stem.with_suffix(".jsonl").write_text(text, encoding="utf-8")


def _as_plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # which NumPy's and torch's numbers and arrays have
        raise TypeError(type(value).__name__)
    return value.tolist()


def _write_table(table: Any, stem: Path) -> None:
    import pyarrow
    from pyarrow import parquet

    if hasattr(table, "with_format"):  # a Dataset, whose slice follows any shuffle or filter
        table = table.with_format("arrow")[:]
    elif not isinstance(table, pyarrow.Table):
        table = pyarrow.Table.from_pandas(table, preserve_index=False)
    parquet.write_table(table, stem.with_suffix(".parquet"))
