"""Caches prepared rows on disk for later runs. The cache only saves time: after any fault, the rows are rebuilt."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from etude.data.store import DamagedStore, Store, StoreWriter
from etude.errors import UserError
from etude.system.removal import remove_files, remove_scratch
from etude.system.user_folders import cache_folder

MAX_BYTES = 10 << 30
MAX_IDLE_SECONDS = 30 * 24 * 3600


def cached_store(key: str, build: Callable[[StoreWriter], None], is_current: Callable[[Store], bool]) -> Store:
    """Returns the store for `key` from the cache, or builds it. Processes that race each build their own."""
    with suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder.
        path = cache_folder() / "data" / f"{key}.rows"
        with suppress(FileNotFoundError, DamagedStore):
            if is_current(store := Store(path.open("rb"))):
                with suppress(OSError):
                    path.touch()
                return store
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        file = _build(build, path.parent)
        with suppress(OSError):
            _publish(file, path)
            _prune(path)
        return Store(file)
    try:
        return Store(_build(build, None))
    except OSError as error:
        raise UserError(
            f"The prepared rows cannot be written: {error}. Point XDG_CACHE_HOME or TMPDIR at a folder with room."
        ) from None


def _build(build: Callable[[StoreWriter], None], folder: Path | None) -> IO[bytes]:
    """Builds a store in an unnamed temporary file, so that a killed process leaves nothing behind."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
        build(StoreWriter(file))
        on_failure.pop_all()
        return file


def _publish(file: IO[bytes], path: Path) -> None:
    # There is no fsync, because the checksum detects a file that a power cut has damaged.
    descriptor, name = tempfile.mkstemp(prefix=".", suffix=".partial", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
        Path(name).replace(path)
    finally:
        remove_scratch(Path(name))


def _prune(newest: Path) -> None:
    """Removes entries that have long been unused, and the least recently used ones beyond the size limit."""
    entries = [(path.stat(), path) for path in newest.parent.iterdir() if path.suffix in (".rows", ".partial")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if path != newest and (total > MAX_BYTES or time.time() - status.st_mtime > MAX_IDLE_SECONDS):
            remove_files(path.parent, [path.name])
