"""The runs in a folder, as the page sees them. Nothing outside that folder is read."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import psutil

from etude.config.loading import parse_tree, validate
from etude.config.section import with_secrets_concealed
from etude.config.tree import Config
from etude.config.yaml_text import dump_yaml, value_as_text
from etude.errors import UserError
from etude.runs.advice import advice
from etude.runs.files import by_step, write_whole
from etude.runs.folder import RunFolder, comparable_lines, parse_metrics
from etude.runs.pace import Pace
from etude.system.secrets import as_written, scrubbed
from etude.types import Metrics
from etude.ui import commands

_DEPTH = 3
_END_BYTES = 2**16
_NAME = re.compile(r"\w[\w.+-]{0,99}")


class Library:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.title = str(root.relative_to(Path.cwd()) if Path.cwd() in root.parents else root)
        self._secrets: dict[Path, Mapping[str, str]] = {}
        """Holds what was typed for each run that this server started, so that the page can resume it."""

    def names(self) -> list[str]:
        """Returns the runs' names, newest first."""
        found = {path: made for path in _run_folders(self.root, _DEPTH) if (made := _made(path))}
        names = [path.relative_to(self.root).as_posix() for path in sorted(found, key=found.__getitem__, reverse=True)]
        # Leave out names that are not valid UTF-8, which cannot be sent to the browser.
        return [name for name in names if name.encode(errors="replace").decode() == name]

    def open(self, name: str | None) -> "SeenRun":
        path = _within(self.root, name or "")
        if not name or not _made(path):
            raise UserError(f"There is no run {name} in {self.root}." if name else "Choose a run first.")
        return SeenRun(name, path, self._secrets.get(path))

    def place_for(self, name: str) -> Path:
        """Returns the folder for a new run. The name of a run that failed before it started may be used again."""
        if not _NAME.fullmatch(name):
            raise UserError("A name is made of letters, digits and . _ + -, and starts with a letter or a digit.")
        path = _within(self.root, name)
        if path.exists() and not (_made(path) and (run := SeenRun(name, path)).state == "failed" and not run.status):
            raise UserError(f"{name} already exists. Choose another name, or resume it under Runs.")
        return path

    def start(self, name: str, config: str, secrets: Mapping[str, str] | None = None) -> None:
        """Starts a run. `secrets` are environment variables that the config refers to."""
        folder = self.place_for(name)
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / commands.CONFIG, config)
        self._secrets[folder] = secrets or {}
        commands.train(folder, folder / commands.CONFIG, secrets=secrets)


class SeenRun:
    """A snapshot of one run's folder."""

    def __init__(self, name: str, path: Path, secrets: Mapping[str, str] | None = None) -> None:
        self.name, self.path, self._folder = name, path, RunFolder(path)
        self._secrets = secrets

    def file(self, name: str) -> Path:
        return _within(self.path, name)

    @cached_property
    def status(self) -> dict[str, Any]:
        with suppress(TypeError):  # the file is JSON, but not an object
            return {} if (self.path / "status.json").is_symlink() else self._folder.status()
        return {}

    @cached_property
    def config(self) -> Config | None:
        with suppress(UserError, OSError, ValueError):
            return _config(self.config_text)
        return None

    @property
    def config_text(self) -> str:
        saved = self.file("config.yaml")
        text = (saved if saved.exists() else self.file(commands.CONFIG)).read_text(encoding="utf-8", errors="replace")
        with suppress(UserError):  # the first releases saved secrets as they were typed
            tree = parse_tree(text, saved.name)
            if (concealed := as_written(with_secrets_concealed(tree))) != tree:
                return dump_yaml(concealed)
        return text

    @cached_property
    def state(self) -> str:
        """The run's state: starting, running, stopping, stopped, finished or failed."""
        launching = self._launched_since_status
        if self._folder.in_use():
            if self._folder.stop_file.exists():
                return "stopping"
            return "running" if self.status.get("state") == "running" and not launching else "starting"
        if self._launcher_lives() and self._launched_since_status:
            return "starting"
        vars(self).pop("status", None)  # read it again, since the run may have ended meanwhile
        said = self.status.get("state")
        return said if said in ("finished", "stopped") and not self._launched_since_status else "failed"

    @property
    def live(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    @property
    def cause(self) -> str | None:
        """Why the run failed, or None if it has not."""
        if self.state != "failed":
            return None
        if self._launched_since_status:
            _, explained, words = f"\n{self.console}".rpartition("\nError: ")
            return f"Error: {words}" if explained else f"It ended while it was starting.\n{self.console}".strip()
        if "state" not in self.status and (self.path / "status.json").exists():
            return "Its status.json is damaged, or is not Etude's."
        return self.status.get("error") or (
            "Its process ended without reporting an error. It may have been killed, or run out of memory. "
            "Resuming goes on from the last checkpoint."
        )

    @property
    def console(self) -> str:
        """The last lines that the run printed, if the page started it."""
        return scrubbed("\n".join(self._ends(commands.LOG)[1].decode(errors="replace").splitlines()[-40:]))

    @cached_property
    def lines(self) -> list[Metrics]:
        """The first and the latest lines of metrics. Reading them all would make the list of runs slow."""
        first, last = (parse_metrics(part) for part in self._ends("metrics.jsonl"))
        finite = ({name: value for name, value in line.items() if math.isfinite(value)} for line in first + last)
        return [line for line in finite if "step" in line]

    @property
    def all_lines(self) -> list[Metrics]:
        with suppress(OSError, UserError):
            return parse_metrics(self.file("metrics.jsonl").read_bytes())
        return []

    @property
    def step(self) -> int:
        return self._count("step") or 0

    @property
    def steps(self) -> int:
        return self._count("steps") or (self.config.run.steps if self.config else 0)

    @property
    def left(self) -> timedelta | None:
        if self.state != "running" or not self.config:
            return None
        pace = Pace(self.steps, self.config.run.eval_every)
        for line in self.lines:
            pace.observe(line)
        return pace.left

    @property
    def headline(self) -> tuple[str, float, float] | None:
        """The title of the run's most telling metric, its first value and its latest value."""
        measures = {
            "val/reward": "held-out reward",
            "val/accuracy": "held-out accuracy",
            "val/loss": "held-out loss",
            "reward/mean": "reward",
            "loss": "loss",
        }
        for name, title in measures.items():
            if values := [line[name] for line in comparable_lines(self.lines) if name in line]:
                return title, values[0], values[-1]
        return None

    @property
    def advice(self) -> list[str]:
        return advice(self.config, self.lines) if self.config else []

    @property
    def checkpoints(self) -> list[int]:
        return list(by_step(self._folder.checkpoints))

    def stop(self) -> None:
        if self.state != "running":
            raise UserError(f"{self.name} is {self.state}, and only a running run can be stopped.")
        self._folder.stop_file.touch()

    def resume(self, steps: int | None) -> None:
        if self.live:
            raise UserError(f"{self.name} is already {self.state}.")
        finished, steps = self.state == "finished", self.steps if steps is None else steps
        if steps <= self.step and (finished or steps != self.steps):  # it may have failed at its last step
            raise UserError(f"{self.name} has taken {self.step} steps. To go on, ask for more than that.")
        source = self.path if (self.path / "config.yaml").exists() else self.file(commands.CONFIG)
        overrides = [f"run.dir={value_as_text(str(self.path))}"]  # the run's folder may have moved
        if steps != self.steps:
            overrides.append(f"run.steps={steps}")
        if finished and self.step < self.steps:  # it stopped early, and would stop again at once
            overrides.append("run.early_stop_patience=null")
        commands.train(self.path, source, *overrides, secrets=self._secrets)

    def _count(self, name: str) -> int | None:
        return value if isinstance(value := self.status.get(name), int) else None

    @property
    def _launched_since_status(self) -> bool:
        return self._launch[1:] == [commands.status_mark(self.path)]

    @property
    def _launch(self) -> list[str]:
        return self._ends(commands.PID)[1].decode(errors="replace").split()

    def _launcher_lives(self) -> bool:
        with suppress(psutil.Error, OSError, ValueError, IndexError):
            process = psutil.Process(int(self._launch[0]))
            return any(str(self.path) in argument for argument in process.cmdline())  # a pid may be reused
        return False

    def _ends(self, name: str) -> tuple[bytes, bytes]:
        """Returns the start and the end of a file. A small file is returned whole, as the end."""
        with suppress(OSError, UserError), self.file(name).open("rb") as file:
            if os.fstat(file.fileno()).st_size <= 2 * _END_BYTES:
                return b"", file.read()
            first = file.read(_END_BYTES // 4)
            file.seek(-_END_BYTES, os.SEEK_END)
            return first, file.read()
        return b"", b""


@lru_cache(maxsize=1024)
def _config(text: str) -> Config:
    return validate(parse_tree(text, "config.yaml"))


def _within(folder: Path, name: str) -> Path:
    with suppress(OSError, ValueError, RuntimeError):
        if (path := (folder / name).resolve()).is_relative_to(folder):
            return path
    raise UserError(f"{name} is outside {folder}, so it is not shown.")


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _made(path: Path) -> int:
    """Returns when the run in `path` was last started, or 0 if `path` is not a run."""
    if not (_modified(path / "status.json") or _modified(path / commands.CONFIG)):
        return 0
    return max(_modified(path / name) for name in ("config.yaml", commands.CONFIG))


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
                yield from [path] if _made(path) else _run_folders(path, depth - 1) if depth > 1 else []
