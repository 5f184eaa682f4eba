"""Puts an export's files into place, where they replace only what an earlier export wrote."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import filelock
from safetensors import SafetensorError

from etude.config.tree import Config
from etude.errors import RunError, UserError
from etude.runs.files import sync
from etude.runs.opening import lineage, runs_started_from
from etude.system.removal import RECORD, record_of, recorded_files, remove_empty_folders, remove_files, remove_scratch

_SCRATCH = ".etude-export-"
_LOCK = f"{_SCRATCH}lock"
# Beside an export, a file of one of these names would be replaced, or be loaded as a part of it.
MODEL_FILES = (
    "README.md",
    "model*.safetensors*",
    "adapter_*",
    "*processor_config.json",
    "config.json",
    "generation_config.json",
    "chat_template.*",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


def check_destination(out: Path, config: Config, overwrite: bool) -> None:
    """Raises `UserError` if the export may not go into `out`."""
    if not out.exists() or (out.is_dir() and not _names_in(out)):
        return None
    if not overwrite:
        raise UserError(f"{out} already exists. Choose another folder, or add --overwrite.")
    sources = (path for one in lineage(config) for path in (one.run.dir, one.model.path, one.model.adapter) if path)
    if not out.is_dir():
        cause = "is not a folder"
    elif any(Path(path).exists() and Path(path).resolve().is_relative_to(out.resolve()) for path in sources):
        cause = "holds the run, or its starting model"
    elif runs := runs_started_from(out):
        cause = f"is the model that the run {runs[0]} started from, and needs in order to open"
    else:
        names = [name for name in _names_in(out) if any(fnmatch(name, pattern) for pattern in MODEL_FILES)]
        return _refuse_to_replace(out, names, recorded_files(out))
    raise UserError(f"{out} {cause}, so --overwrite will not replace it. Choose another folder.")


@contextmanager
def written_whole(out: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files take the place of an earlier export's in `out` if the block succeeds.

    The scratch folder lies inside `out`, which cannot be swapped whole: it may be a mount point or a shell's working
    folder, and may hold the user's own files.
    """
    with _scratch_in(out, out) as scratch:
        yield scratch
        _move_into_place(scratch, out)


@contextmanager
def _scratch_in(place: Path, out: Path) -> Iterator[Path]:
    """Locks the folder `place` for an export to `out`, and yields a scratch folder within it."""
    made = [folder for folder in (place, *place.parents) if not folder.exists()]
    lock = filelock.FileLock(place / _LOCK, timeout=0)
    try:
        place.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another export is writing to {out}. Wait for it, or choose another name.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        _remove_scratch_folders(place)  # an export that was killed leaves one
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=place))
        yield scratch
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write to {out}: {error}.") from error
    finally:
        _remove_scratch_folders(place)
        lock.release()
        remove_scratch(place / _LOCK)
        remove_empty_folders(made)


def check_file_destination(out: Path, mark: bytes, overwrite: bool) -> None:
    """Raises `UserError` if a one-file export may not go to `out`. An export's file has `mark` near its start."""
    if not out.exists():
        return
    if not out.is_file():
        raise UserError(
            f"{out} is a folder, and a file of that name is to be written. Move it, or choose another name."
        )
    if not overwrite:
        raise UserError(f"{out} already exists. Choose another name, or add --overwrite.")
    with out.open("rb") as file:
        if mark not in file.read(256):
            raise UserError(f"{out} was not written by an export, so --overwrite will not replace it.")


@contextmanager
def file_written_whole(out: Path) -> Iterator[Path]:
    """Yields a path in a scratch folder. If the block succeeds, the file that it wrote there becomes `out`."""
    place = out.with_name(f"{_SCRATCH}{out.name}")
    with _scratch_in(place, out) as scratch:
        yield scratch / out.name
        sync(scratch / out.name)
        (scratch / out.name).replace(out)
    remove_empty_folders([place])  # an export that was killed leaves it


def _move_into_place(scratch: Path, out: Path) -> None:
    new_record, earlier = record_of(scratch), recorded_files(out)
    names = [file.relative_to(scratch).as_posix() for file in scratch.rglob("[!.]*") if file.is_file()]
    _refuse_to_replace(out, [name for name in names if (out / name).exists()], earlier)

    def write_record(text: str) -> None:
        (scratch / RECORD).write_text(text, encoding="utf-8")
        (scratch / RECORD).replace(out / RECORD)

    # While the files change places, the record lists both sets, so that a kill leaves no file unaccounted for.
    write_record(((out / RECORD).read_text(encoding="utf-8") if earlier else "") + new_record)
    remove_files(out, earlier)
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (scratch / name).replace(out / name)
    write_record(new_record)


def _refuse_to_replace(out: Path, names: Iterable[str], recorded: Iterable[str]) -> None:
    if in_the_way := sorted(set(names) - set(recorded)):
        raise UserError(
            f"{out} holds {', '.join(in_the_way)}, which no export has a record of writing, or which changed since. "
            "--overwrite replaces only an export's own files. Move those away, or choose another folder."
        )


def _remove_scratch_folders(out: Path) -> None:
    for folder in out.glob(f"{_SCRATCH}*/"):
        remove_scratch(folder)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if not path.name.startswith(_SCRATCH)]
