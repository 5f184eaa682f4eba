"""Deletes files. No other module does, and this one deletes only what there is a record of Etude's having written.

The record is a list of files, as in a checkpoint's manifest, or else a hidden name that only Etude gives.
"""

import hashlib
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

RECORD = ".etude-files.sha256"
"""This file lists what Etude wrote in a folder that the user may add to. `sha256sum --check` can read it."""

_SCRATCH = re.compile(r"\.(?:.+\.(?:partial|shards|old)|sampler|etude-export-.+)")


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes the files that a record names, and the subfolders that this leaves empty. It follows no link."""
    inside = folder.resolve()
    for name in names:
        file = inside / name
        if ".." not in file.parts and file.is_relative_to(inside) and file.parent.resolve() == file.parent:
            file.unlink(missing_ok=True)
            remove_empty_folders(parent for parent in file.parents if inside in parent.parents)


def remove_empty_folders(folders: Iterable[Path]) -> None:
    """Removes the folders in order, and stops at the first that holds anything."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def remove_scratch(path: Path) -> None:
    """Removes one of Etude's hidden temporary files or folders, or a folder directly within one, if it is there."""
    if not any(_SCRATCH.fullmatch(part.name) for part in (path, path.parent)):
        raise ValueError(f"{path} does not have the name of a temporary file.")
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def record_of(folder: Path) -> str:
    """Returns the text of a record that lists all the files now in `folder`, other than hidden ones."""
    files = (file for file in sorted(folder.rglob("[!.]*")) if file.is_file())
    return "".join(f"{sha256_of(file)}  {file.relative_to(folder).as_posix()}\n" for file in files)


def recorded_files(folder: Path) -> list[str]:
    """Returns the names of the files that the folder's record lists, and that nobody has changed since."""
    lines = (folder / RECORD).read_text(encoding="utf-8").splitlines() if (folder / RECORD).is_file() else []
    entries = (line.partition("  ")[::2] for line in lines)
    return [name for digest, name in entries if (folder / name).is_file() and sha256_of(folder / name) == digest]


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
