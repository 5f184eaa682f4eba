"""One run's folder, as the page sees it, and the requests to stop and to resume that run."""

import math
import os
from collections.abc import Mapping, Sequence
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
from etude.runs.files import append
from etude.runs.folder import RunFolder, comparable_lines, parse_metrics
from etude.runs.pace import Pace
from etude.system.secrets import as_written, scrubbed
from etude.types import Metrics
from etude.ui import commands

_END_BYTES = 2**16
_CANCELLED = "cancelled"
"""The last word of a launch's record, if the run was stopped before it began to train."""


class SeenRun:
    """A snapshot of one run's folder."""

    def __init__(self, name: str, path: Path, secrets: dict[str, str] | None = None) -> None:
        self.name, self.path, self._folder = name, path, RunFolder(path)
        self.secrets = {} if secrets is None else secrets
        """The environment variables that hold what was typed for this run."""

    def file(self, name: str) -> Path:
        return within(self.path, name)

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
    def offline(self) -> bool:
        """True if the run learns the replies in its data, and samples none."""
        return self.config is not None and self.config.algorithm.row_format is not None

    @property
    def has_teacher(self) -> bool:
        return self.config is not None and self.config.algorithm.kind == "distill"

    @property
    def has_reward(self) -> bool:
        """False if the run goes by its own scores of replies, as offline runs and most distillations do."""
        return self.config is None or (not self.offline and bool(self.config.reward))

    @property
    def tools(self) -> list[str]:
        """The names of the run's tools, as far as its config tells them."""
        given = self.config.rollout.tools if self.config else ()
        return [tool.rpartition(":")[2] for tool in given if isinstance(tool, str)]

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
            if self._folder.stop_file.exists() or self._cancelled:
                return "stopping"
            return "running" if self.status.get("state") == "running" and not launching else "starting"
        if self._launcher() and self._launched_since_status:
            return "stopping" if self._cancelled else "starting"
        vars(self).pop("status", None)  # read it again, since the run may have ended meanwhile
        said = self.status.get("state")
        if self._cancelled:
            return said if said in ("finished", "failed") else "stopped"
        return said if said in ("finished", "stopped") and not self._launched_since_status else "failed"

    @property
    def live(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    @property
    def cause(self) -> str | None:
        """Why the run failed, or None if it has not."""
        if self.state != "failed":
            return None
        if self._launched_since_status and not self._cancelled:
            words = commands.split_off_error(self.console)[1]
            return f"Error: {words}" if words else f"It ended while it was starting.\n{self.console}".strip()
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
    def evaluations(self) -> list[Metrics]:
        """All the lines of metrics that have held-out scores."""
        with suppress(OSError, UserError):
            return _evaluations(file := self.file("metrics.jsonl"), version_of(file))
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
    def headline(self) -> tuple[str, float | None, float] | None:
        """The title of the run's most telling metric, its first value if it has had several, and its latest."""
        measures = {
            "val/reward": "held-out reward",
            "val/accuracy": "held-out accuracy",
            "val/loss": "held-out KL from the teacher" if self.has_teacher else "held-out loss",
            "reward/mean": "reward",
            "teacher/kl": "KL from the teacher",
            "loss": "loss",
        }
        for name, title in measures.items():
            if values := [line[name] for line in comparable_lines(self.lines) if name in line]:
                return title, values[0] if len(values) > 1 else None, values[-1]
        return None

    def stop(self) -> None:
        """Lets a running run finish its step and save. One that the page is still starting is ended at once."""
        if not self.live:
            raise UserError(f"{self.name} has already {self.state}.")
        if self._launched_since_status and (process := self._launcher()):
            append(self.file(commands.PID), f"{_CANCELLED}\n")
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        else:
            self._folder.stop_file.touch()

    def resumption(self, steps: int | None, changes: Sequence[str] = ()) -> tuple[Path, list[str]]:
        """Returns the config and the overrides that make the run go on until `steps`."""
        if self.live:
            raise UserError(f"{self.name} is already {self.state}.")
        finished, steps = self.state == "finished", self.steps if steps is None else steps
        if steps <= self.step and (finished or steps != self.steps):  # it may have failed at its last step
            raise UserError(f"{self.name} has taken {self.step} steps. To go on, ask for more than that.")
        source = self.path if (self.path / "config.yaml").exists() else self.file(commands.CONFIG)
        overrides = [f"run.steps={steps}"] if steps != self.steps else []
        if finished and self.step < self.steps:  # it stopped early, and would stop again at once
            overrides.append("run.early_stop_patience=null")
        return source, [*overrides, *changes, f"run.dir={value_as_text(str(self.path))}"]  # the folder may have moved

    def resume(self, steps: int | None, changes: Sequence[str] = (), secrets: Mapping[str, str] | None = None) -> None:
        source, overrides = self.resumption(steps, changes)
        self.secrets.update(secrets or {})
        commands.train(self.path, source, *overrides, secrets=self.secrets)

    def _count(self, name: str) -> int | None:
        return value if isinstance(value := self.status.get(name), int) else None

    @property
    def _launched_since_status(self) -> bool:
        return self._launch[1:2] == [commands.status_mark(self.path)]

    @property
    def _cancelled(self) -> bool:
        return _CANCELLED in self._launch and self._launched_since_status

    @property
    def _launch(self) -> list[str]:
        return self._ends(commands.PID)[1].decode(errors="replace").split()

    def _launcher(self) -> psutil.Process | None:
        """Returns the process that the page last started for this run, if it still lives."""
        with suppress(psutil.Error, OSError, ValueError, IndexError):
            process = psutil.Process(int(self._launch[0]))
            words = process.cmdline()
            is_ours = "train" in words and {str(self.path), str(self.path / commands.CONFIG)} & set(words)
            return process if is_ours else None  # a pid may be reused
        return None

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


@lru_cache(maxsize=32)
def _evaluations(file: Path, version: tuple[int, int]) -> list[Metrics]:
    return parse_metrics(b"\n".join(line for line in file.read_bytes().splitlines() if b'"val/' in line))


def version_of(file: Path) -> tuple[int, int]:
    """Returns a value that changes when the file does, as the key for a cache of its content."""
    try:
        return (found := file.stat()).st_mtime_ns, found.st_size
    except OSError:
        return 0, 0


def within(folder: Path, name: str) -> Path:
    with suppress(OSError, ValueError, RuntimeError):
        if (path := (folder / name).resolve()).is_relative_to(folder):
            return path
    raise UserError(f"{name} is outside {folder}, so it is not shown.")


def started_at(path: Path) -> int:
    """Returns when the run in `path` was last started, or 0 if `path` is not a run."""
    status, saved, launched = (version_of(path / name)[0] for name in ("status.json", "config.yaml", commands.CONFIG))
    return max(saved, launched) if status or launched else 0
