"""The file that `etude generate` writes, and the hidden journal beside it from which the file resumes.

The journal's first line says what is being sampled. Each later line is written after a batch's rows are on disk, and
holds their length, their checksum and the batch's rewards.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import filelock

from etude.errors import RunError, UserError
from etude.images.decoding import encode
from etude.images.image_ref import ImageRef
from etude.runs.files import append, json_lines, write_whole
from etude.system.removal import remove_empty_folders, remove_files
from etude.types import Episode, Group, Task

_START_AGAIN = "Choose another file, or add --overwrite to start again."


class Output:
    """Locks the file while it is open. Nothing on disk changes until `begin` is called."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        if path.suffix.lower() != ".jsonl" or path.is_dir():
            raise UserError(f"The rows are written to a file whose name ends in .jsonl, and {path} is not one.")
        self.path, self._overwrite = path, overwrite
        self._journal = path.with_name(f".{path.name}.journal")
        self._lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
        self._header: dict[str, Any] = {}
        self._batches: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        self._made = [folder for folder in self.path.absolute().parents if not folder.exists()]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is writing {self.path}. Wait for it, or choose another file.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            self._read()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        remove_files(self.path.parent, [Path(self._lock.lock_file).name])
        remove_empty_folders(self._made)

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that were chosen for the machine when the file was begun. They are empty for a new file."""
        return dict(self._header.get("chosen", {}))

    @property
    def tasks(self) -> int:
        """How many tasks are done."""
        return sum(len(batch["groups"]) for batch in self._batches)

    @property
    def rows(self) -> int:
        return sum(int(batch["rows"]) for batch in self._batches)

    def groups(self) -> list[Group]:
        """Returns a group for each task that is done, with only what scoring needs."""
        return [
            Group(Task("", origin=origin), tuple(Episode((), (), "", policy_version=0, **one) for one in episodes))
            for batch in self._batches
            for origin, episodes in batch["groups"]
        ]

    def check_continues(self, origin: Mapping[str, Any]) -> None:
        """Raises `UserError` if any part of `origin` is not what the rows so far were sampled with."""
        if self._header and (changed := [name for name in origin if self._header["origin"].get(name) != origin[name]]):
            raise UserError(f"{self.path} was begun otherwise. These differ: {', '.join(changed)}. {_START_AGAIN}")

    def begin(self, origin: Mapping[str, Any], chosen: Mapping[str, Any], tasks: int) -> None:
        """Starts the file, or cuts it back to its last whole batch. `origin` is all that decides the rows."""
        self.check_continues(origin)
        if self._header and self.tasks == tasks:
            return
        self._header = self._header or {"origin": dict(origin), "chosen": dict(chosen), "tasks": tasks}
        try:
            # The journal goes first, so that the file is never there without one.
            write_whole(self._journal, "".join(json.dumps(line) + "\n" for line in (self._header, *self._batches)))
            append(self.path, b"")
            os.truncate(self.path, sum(batch["bytes"] for batch in self._batches))
        except OSError as error:
            raise self._cannot_write(error) from None

    def add(self, rows: Sequence[Mapping[str, Any]], groups: Sequence[Group]) -> None:
        """Appends the rows of one batch, and then notes that its groups are done."""
        content = json_lines(rows).encode(errors="backslashreplace")
        batch = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest(), "rows": len(rows)}
        batch["groups"] = [[group.task.origin, list(map(_outcome, group.episodes))] for group in groups]
        try:
            append(self.path, content)
            append(self._journal, json.dumps(batch) + "\n")
        except OSError as error:
            raise self._cannot_write(error) from None
        self._batches.append(batch)

    def save_image(self, image: ImageRef) -> str:
        """Saves a copy of an image in a folder beside the file, and returns its path from there."""
        name = f"{self.path.stem}-images/{image.digest}.{'jpg' if image.lossy else 'png'}"
        try:
            if not (self.path.parent / name).exists():
                write_whole(self.path.parent / name, encode(image.load(), lossy=image.lossy))
        except OSError as error:
            raise self._cannot_write(error) from None
        return name

    def _read(self) -> None:
        """Reads the journal, and refuses a file that is not as the journal describes it."""
        if not self.path.exists():
            return
        lines = []
        with suppress(OSError, ValueError):  # the last line may have been cut short
            for line in self._journal.read_bytes().splitlines():
                lines.append(json.loads(line))
        if not lines:
            if self.path.stat().st_size:
                raise UserError(f"{self.path} exists, and there is no record of generating it. Choose another file.")
            return
        header, *batches = lines
        with self.path.open("rb") as file:
            intact = all(hashlib.sha256(file.read(one["bytes"])).hexdigest() == one["sha256"] for one in batches)
            finished = sum(len(batch["groups"]) for batch in batches) == header["tasks"]
            if not intact or (finished and file.read(1)):
                raise UserError(f"{self.path} has changed since it was generated. Move it, or choose another file.")
        if not self._overwrite and batches:
            self._header, self._batches = header, batches

    def _cannot_write(self, error: OSError) -> RunError:
        return RunError(f"Cannot write to {self.path}: {error.strerror}. The same command resumes it.")


def _outcome(episode: Episode) -> dict[str, Any]:
    return {name: getattr(episode, name) for name in ("reward", "stop", "failed", "failure_reward")}
