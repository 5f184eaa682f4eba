"""Keeps the files that a config's objects were saved as, in the folder `inputs` of their run."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from safetensors import SafetensorError

from etude.errors import UserError
from etude.runs.files import sync, write_whole
from etude.system.removal import RECORD, record_of, recorded_files, remove_empty_folders, remove_files, remove_scratch


class SavedInputs:
    """On exit, this removes what it saved and the run's config.yaml does not name, as when the run was refused."""

    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / "inputs"
        self._new_folders = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        self._saved: list[Path] = []

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        """Returns a folder that holds what `write` puts into one. Its name ends in a hash of that content."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = Path(tempfile.mkdtemp(prefix=f".{name}-", suffix=".partial", dir=self._folder))
            try:
                write(partial)
                partial.chmod(self._folder.stat().st_mode)  # a temporary folder is private to its owner
                write_whole(partial / RECORD, record := record_of(partial))
                folder = self._folder / f"{name}-{hashlib.sha256(record.encode()).hexdigest()[:12]}"
                self._put_in_place(partial, folder)
            finally:
                remove_scratch(partial)
        except (OSError, SafetensorError) as error:
            raise UserError(f"run.dir: cannot save the config's objects in {self._folder}: {error}.") from None
        return folder

    def _put_in_place(self, partial: Path, folder: Path) -> None:
        for file in partial.iterdir():
            sync(file)
        try:
            self._saved.append(partial.rename(folder))
        except OSError:
            if not folder.is_dir():  # if it is, an earlier call or another process has saved the same content
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        config = ""
        with suppress(OSError):
            config = (self._run / "config.yaml").read_text(encoding="utf-8")
        for folder in self._saved:
            if folder.name.rpartition("-")[2] not in config:
                remove_files(folder, [*recorded_files(folder), RECORD])
                remove_empty_folders([folder])
        if self._run in self._new_folders and not (self._run / "status.json").exists():
            remove_files(self._run, [".lock"])
        remove_empty_folders(folder for folder in self._new_folders if folder.exists())
