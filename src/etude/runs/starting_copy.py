"""A run that starts from another keeps a copy of it, since that one may go on training or be deleted."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from etude.config.paths import STARTING_RUN
from etude.errors import UserError
from etude.runs.files import sync, write_whole
from etude.runs.folder import RunFolder
from etude.runs.opening import MARKS, is_run, open_run
from etude.system.removal import RECORD, record_of, recorded_files, remove_empty_folders, remove_files, remove_scratch


def keep_starting_run(model: Path, folder: RunFolder, open_parts: ExitStack) -> None:
    """Copies `model` into the new run's folder, if `model` is a run.

    If the new run never starts, the copy is removed when `open_parts` closes.
    """
    copy, partial = folder.path / STARTING_RUN, folder.path / f".{STARTING_RUN}.partial"

    def remove() -> None:
        remove_scratch(partial)
        if (copy / RECORD).exists() and not copy.is_symlink():
            remove_files(copy, [*recorded_files(copy), RECORD])
            remove_empty_folders([copy])

    remove()  # an earlier attempt may have left a copy
    if is_run(copy) or (is_run(model) and copy.exists()):
        raise UserError(f"run.dir: {copy} is in the way, and is not this run's to remove. Choose another folder.")
    if is_run(model):
        open_parts.callback(lambda: None if folder.status() else remove())
        try:
            _copy(model, partial)
            write_whole(partial / RECORD, record_of(partial))
            partial.rename(copy)
        except OSError as error:
            raise UserError(f"model.path: cannot copy the last checkpoint of {model}: {error}") from error


def _copy(source: Path, copy: Path) -> None:
    """Copies what it takes to open the run `source` at its last checkpoint."""
    checkpoint = open_run(source)[1]
    shutil.copytree(checkpoint.path, copy / "checkpoints" / checkpoint.path.name, copy_function=_link_or_copy)
    for name in MARKS:
        shutil.copy(source / name, copy)
    if is_run(source / STARTING_RUN):
        _copy(source / STARTING_RUN, copy / STARTING_RUN)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)
        sync(Path(destination))
