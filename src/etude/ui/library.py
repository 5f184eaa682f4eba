"""The runs in a folder. Nothing outside that folder is read."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from etude.errors import UserError
from etude.runs.files import write_whole
from etude.ui import commands
from etude.ui.seen_run import SeenRun, started_at, within

_DEPTH = 3
_NAME = re.compile(r"\w[\w.+-]{0,99}")


class Library:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.title = str(root.relative_to(Path.cwd()) if Path.cwd() in root.parents else root)
        self.lock = threading.RLock()
        """Held while the page is drawn and while a run is started, since half a launch looks like a failed run."""
        self._secrets: dict[Path, dict[str, str]] = {}
        """Holds what was typed for each run that this server started, so that the page can resume it."""

    def names(self) -> list[str]:
        """Returns the runs' names, newest first."""
        found = {path: made for path in _run_folders(self.root, _DEPTH) if (made := started_at(path))}
        names = [path.relative_to(self.root).as_posix() for path in sorted(found, key=found.__getitem__, reverse=True)]
        # Leave out names that are not valid UTF-8, which cannot be sent to the browser.
        return [name for name in names if name.encode(errors="replace").decode() == name]

    def open(self, name: str | None) -> SeenRun:
        path = within(self.root, name or "")
        if not name or not started_at(path):
            raise UserError(f"There is no run {name} in {self.root}." if name else "Choose a run first.")
        return SeenRun(name, path, self._secrets.setdefault(path, {}))

    def open_all(self) -> dict[str, SeenRun]:
        """Maps each run's name to the run, newest first."""
        runs = {}
        for name in self.names():
            with suppress(UserError):  # it has just been removed
                runs[name] = self.open(name)
        return runs

    def place_for(self, name: str) -> Path:
        """Returns the folder for a new run. The name of a run that never got to train may be used again."""
        if not _NAME.fullmatch(name):
            raise UserError("A name is made of letters, digits and . _ + -, and starts with a letter or a digit.")
        path = within(self.root, name)
        if path.exists() and not (started_at(path) and not (run := SeenRun(name, path)).live and not run.status):
            raise UserError(f"{name} already exists. Choose another name, or resume it under Runs.")
        return path

    def name_after(self, name: str) -> str:
        """Returns a free name that follows `name`, as `trial-2` follows `trial`."""
        stem = re.sub(r"-\d{1,3}$", "", name)[:90]
        return next(free for number in count(2) if not (self.root / (free := f"{stem}-{number}")).exists())

    def start(self, name: str, config: str, secrets: Mapping[str, str] | None = None) -> None:
        """Starts a run. `secrets` are environment variables that the config refers to."""
        with self.lock:
            folder = self.place_for(name)
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / commands.CONFIG, config)
            self._secrets[folder] = dict(secrets or {})
            commands.train(folder, folder / commands.CONFIG, secrets=secrets)


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
                yield from [path] if started_at(path) else _run_folders(path, depth - 1) if depth > 1 else []
