"""Reads Parquet, Arrow and hub data sets. Only this module uses `datasets`, and imports it only when needed."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etude.data.rows import Row
from etude.errors import UserError

_BATCH_ROWS = 256


def read_arrow_rows(path: Path) -> Iterator[Row]:
    is_parquet = path.suffix.lower() == ".parquet"
    try:
        with path.open("rb") as file:
            start = file.read(64)
            file.seek(0)
            if start.startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull.")
            if is_parquet:
                batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_BATCH_ROWS)
            elif start.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            yield from _rows(batches)
    except (pa.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{path} cannot be read as {kind}: {_first_line(error)}. Download or write it again.") from None


class HubData:
    """Loads the splits of a data set on the Hugging Face hub, which `datasets` downloads and caches."""

    def __init__(self, repository: str, subset: str | None, split: str | None) -> None:
        try:
            loaded = _load_dataset(repository, subset, split)
        except Exception as error:  # The hub client, the network and the builders share no base class.
            raise UserError(
                f"{repository} is not a file or folder here, and loading it from the Hugging Face hub failed: "
                f"{_first_line(error, lines=2)}. Check the path, or write a hub id as owner/name:subset@split."
            ) from None
        self._splits = {split: loaded} if split else {str(name): part for name, part in loaded.items()}

    @property
    def splits(self) -> list[str]:
        return list(self._splits)

    def files(self, split: str) -> list[Path]:
        return [Path(entry["filename"]) for entry in self._splits[split].cache_files]

    def rows(self, split: str) -> Iterator[Row]:
        return _rows(self._splits[split].with_format("arrow").iter(_BATCH_ROWS))


def _load_dataset(repository: str, subset: str | None, split: str | None) -> Any:
    import datasets

    from etude.system import hub

    if not hub.answers(repository, "README.md", "dataset"):
        with hub.offline(), suppress(OSError):  # if nothing is cached, go online and let the client retry
            return datasets.load_dataset(repository, subset, split=split)
    return datasets.load_dataset(repository, subset, split=split)


def _first_line(error: Exception, lines: int = 1) -> str:
    return " ".join(str(error).splitlines()[:lines])[:400].rstrip(". ") or type(error).__name__


def _rows(batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        names = batch.schema.names
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            columns = [_values(column) for column in batch.slice(start, _BATCH_ROWS).columns]
            for values in zip(*columns, strict=True):
                number += 1
                yield Row(dict(zip(names, values, strict=True)), str(number), f"row {number}")


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):
        # Convert through the shortest decimal text, or 0.1 would become 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    values: list[Any] = column.to_pylist()
    if any(kind in str(column.type) for kind in ("arrow.json", "map<")):
        return [_plain(value, column.type) for value in values]
    return values


def _plain(value: Any, kind: Any) -> Any:
    """Converts an Arrow value to plain Python.

    `datasets` stores mixed types as JSON text, and Arrow gives maps as pairs.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _plain(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return value
