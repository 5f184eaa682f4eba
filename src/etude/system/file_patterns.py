"""Finds the files that a pattern such as `shards/*.parquet` names."""

import glob
import os
from pathlib import Path


def split_pattern(path: Path) -> tuple[Path, str]:
    """Returns the deepest existing folder at the start of `path`, and the rest of it, which may hold wildcards.

    So a folder whose own name has brackets is not taken for a pattern.
    """
    folder = next(parent for parent in path.absolute().parents if os.path.isdir(parent))  # noqa: PTH112
    return folder, path.absolute().relative_to(folder).as_posix()


def files_matching(folder: Path, pattern: str) -> list[str]:
    """Returns the relative paths of the files that match, in order. Links are followed, and hidden files left out."""
    found = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 - pathlib's follows no links to folders
    return sorted(Path(name).as_posix() for name in found if not (folder / name).is_dir())


def matches_a_path(name: str) -> bool:
    """True if `name` exists, or is a pattern that some file matches."""
    if os.path.exists(name):  # noqa: PTH110 - unlike pathlib, this takes a name too long for the system as absent
        return True
    return glob.has_magic(name) and bool(files_matching(*split_pattern(Path(name))))
