"""Locates the cache folder, where Etude keeps files that it can rebuild."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "etude"
