"""Keeps a file's tasks on disk, so that memory holds only a few numbers per row and a second run reads nothing again.

A store is one file: a JSON line per task, the index, a JSON summary, the sizes of the first two, and a checksum.
"""

import hashlib
import json
import os
import struct
import threading
import weakref
from array import array
from collections.abc import Iterable
from dataclasses import astuple
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from etude.data.columns import is_blank, look_up
from etude.data.saved_values import from_json, tagged
from etude.images.finding import image_refs_of
from etude.images.image_ref import ImageRef, ImageRefs
from etude.types import Task

_SIZES = struct.Struct("<QQ")
_CHECKSUM_BYTES = 32


def _tag(value: Any) -> Any:
    """Converts a value that Parquet can hold but JSON cannot, falling back on its text."""
    try:
        return tagged(value)
    except TypeError:
        return str(value)


_encode = json.JSONEncoder(default=_tag, separators=(",", ":"), check_circular=False).encode


def _stamps(refs: Iterable[ImageRef]) -> bytes:
    def stamp(path: str) -> object:
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return "".join(str(stamp(one.source)) for one in refs if isinstance(one.source, str)).encode()


class DamagedStore(Exception):
    pass


class StoreWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = hashlib.sha256()
        self._content = hashlib.sha256()
        self._index = array("Q")
        self._size = 0
        self._stamps = hashlib.sha256()
        self._names_files = False
        self.rows_with_images = 0

    def add(self, task: Task, key: str, length: int, prompt_hash: int) -> None:
        """Appends a task.

        `key` follows the file's name in the task's id, and is left out of the content hash because lines may move.
        """
        content = _encode([task.prompt, task.answer, task.extra]).encode()
        self._content.update(content)
        images = b"[]"
        if refs := image_refs_of(task.images):
            images = _encode([astuple(ref) for ref in refs]).encode()
            self._content.update("".join(ref.digest for ref in refs).encode())
            self._stamps.update(stamps := _stamps(refs))
            self._names_files |= bool(stamps)
            self.rows_with_images += 1
        self._write(b"[%b,%b,%b]\n" % (_encode(key).encode(), content, images))
        self._index.extend((self._size, length, prompt_hash))

    def finish(self, notes: list[str], warnings: list[str], anchors: list[str]) -> None:
        """Writes the index, summary and checksum.

        `anchors` are the folders that relative image paths were resolved in.
        """
        body_size = self._size
        self._write(np.asarray(self._index, dtype="<u8").tobytes())
        index_size = self._size - body_size
        files = [anchors, self._stamps.hexdigest()] if self._names_files else None
        summary = {"content": self._content.hexdigest(), "notes": notes, "warnings": warnings}
        self._write(_encode(summary | {"has_images": bool(self.rows_with_images), "files": files}).encode())
        self._write(_SIZES.pack(body_size, index_size))
        self._file.write(self._checksum.digest())
        self._file.flush()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._checksum.update(data)
        self._size += len(data)


class Store:
    """Reads tasks from a store.

    It keeps `file` open, so it still works after the cache entry is removed or replaced.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)
        end = _verify(file) - _SIZES.size
        body_size, index_size = _SIZES.unpack(self._read(end, end + _SIZES.size))
        index = np.frombuffer(self._read(body_size, body_size + index_size), dtype="<u8").reshape(-1, 3)
        summary = json.loads(self._read(body_size + index_size, end))
        self._ends: NDArray[np.uint64] = index[:, 0]
        self.lengths: NDArray[np.uint64] = index[:, 1]
        self.prompt_hashes: NDArray[np.uint64] = index[:, 2]
        self.content_hash: str = summary["content"]
        self.notes: list[str] = summary["notes"]
        self.warnings: list[str] = summary["warnings"]
        self.has_images: bool = summary["has_images"]
        self._files = summary["files"]

    def __len__(self) -> int:
        return len(self._ends)

    def task(self, index: int, name: str) -> Task:
        """Returns a fresh copy of a task, with an id that places it in the file called `name`."""
        line = self._read(int(self._ends[index - 1]) if index else 0, int(self._ends[index]))
        key, (prompt, answer, extra), images = from_json(line.decode())
        source = look_up(extra, "data_source")
        refs = ImageRefs(ImageRef(digest, tuple(size), *rest) for digest, size, *rest in images) if images else ()
        return Task(prompt, answer, refs, extra, name + key, origin=name if is_blank(source) else str(source))

    def sees_the_same_files(self, anchors: list[str]) -> bool:
        """True if the image files that the rows name are unchanged. The data file's hash does not cover them."""
        if self._files is None:
            return True
        stamps = hashlib.sha256()
        for index in range(len(self)):
            stamps.update(_stamps(image_refs_of(self.task(index, "").images)))
        return bool(self._files == [anchors, stamps.hexdigest()])

    def _read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)


def _verify(file: IO[bytes]) -> int:
    """Returns the number of bytes that the checksum covers, or raises `DamagedStore` if it does not match."""
    size = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
    file.seek(0)
    checksum = hashlib.sha256()
    for start in range(0, size, 1 << 20):
        checksum.update(file.read(min(1 << 20, size - start)))
    if size < _SIZES.size or file.read() != checksum.digest():
        raise DamagedStore
    return size
