"""A run that starts from another keeps a copy of it, since that one may go on training or be deleted."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from etude.config.paths import STARTING_RUN
from etude.errors import UserError
from etude.runs.files import sync
from etude.runs.folder import RunFolder
from etude.runs.opening import MARKS, is_run, open_run


def keep_starting_run(model: Path, folder: RunFolder, open_parts: ExitStack) -> None:
    """Copies `model` into the new run's folder, if `model` is a run.

    If the new run never starts, the copy is removed when `open_parts` closes.
    """

    def remove() -> None:
        shutil.rmtree(folder.path / STARTING_RUN, ignore_errors=True)

    if is_run(model):
        remove()  # an earlier attempt may have left a copy
        open_parts.callback(lambda: None if folder.status() else remove())
        try:
            _copy(model, folder.path / STARTING_RUN)
        except OSError as error:
            raise UserError(f"model.path: cannot copy the last checkpoint of {model}: {error}") from error
    elif is_run(folder.path / STARTING_RUN):
        remove()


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
