"""A run folder: its lock, config, status and logs."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypeAlias

import filelock

from etude.config.tree import Config
from etude.config.yaml_text import dump_yaml
from etude.errors import UserError
from etude.images.decoding import encode
from etude.images.finding import image_refs_of
from etude.images.image_ref import ImageRef
from etude.runs.files import append, by_step, json_lines, step_name, write_whole
from etude.runs.notes import NOTES, Recorder
from etude.system.removal import remove_empty_folders, remove_files
from etude.system.secrets import scrubbed
from etude.types import Group, Metrics, Task

FORMAT = 1

State: TypeAlias = Literal["running", "finished", "stopped", "failed"]
EpisodeLog: TypeAlias = Literal["episodes", "validation", "baseline"]

_KEPT_PIXELS = 1024 * 1024
_STEP_LOGS = ("episodes", "validation", "baseline", "tasks")
_OWN_NAMES = ("config.yaml", "status.json", "metrics.jsonl", "checkpoints", *_STEP_LOGS, NOTES, "curves.png", "STOP")


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise UserError(f"{path} has format {found}, and this Etude reads up to {FORMAT}. Upgrade Etude.")


def parse_metrics(text: bytes) -> list[Metrics]:
    """Parses metrics.jsonl, skipping half-written lines and anything else that is not a step's numbers."""
    lines = []
    for line in text.splitlines():
        with suppress(ValueError, AttributeError):
            lines.append({name: value for name, value in json.loads(line).items() if isinstance(value, int | float)})
    return [line for line in lines if "step" in line]


def comparable_lines(lines: Sequence[Metrics]) -> list[Metrics]:
    """Returns the lines that the latest version of the reward scored.

    If the reward has changed, they begin with a line for the baseline that was measured then.
    """
    changed_after = lines[-1].get("reward_changed_after") if lines else None
    alike = [line for line in lines if line.get("reward_changed_after") == changed_after]
    baseline = next((line["val/baseline"] for line in alike if "val/baseline" in line), None)
    if changed_after is None or baseline is None or alike[0]["step"] == changed_after:
        return alike
    return [{"step": changed_after, "val/reward": baseline, "reward_changed_after": changed_after}, *alike]


def held_out_log(line: Metrics) -> EpisodeLog:
    """Returns the log that holds the held-out episodes of one of the `comparable_lines`."""
    return "validation" if "val/length" in line or "reward_changed_after" not in line else "baseline"


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("etude", "torch", "transformers")} | {"python": platform.python_version()}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stop_file = path / "STOP"
        self.checkpoints = path / "checkpoints"
        self.sampler_weights = path / ".sampler"
        self.notes = Recorder(path / NOTES)
        self._metrics, self._lock = path / "metrics.jsonl", path / ".lock"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder for this run.

        The operating system drops the lock if the process dies. On exit, a new folder that was never written to is
        removed.
        """
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = filelock.FileLock(self._lock, timeout=1)  # wait a little, since `in_use` takes the lock briefly
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            holder = f"process {pid}" if (pid := self.status().get("pid")) else "another process"
            raise UserError(f"run.dir: {self.path} is in use by {holder}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from None
        try:
            self._check_is_ours()
            remove_files(self.path, [self.stop_file.name])
            yield
        finally:
            lock.release()
            if created and not (self.path / "status.json").exists():
                with suppress(OSError):
                    remove_files(self.path, [self._lock.name])
                    remove_empty_folders(created)

    def in_use(self) -> bool:
        if not self._lock.exists():
            return False
        try:
            with filelock.FileLock(self._lock, timeout=0.05):
                return False
        except filelock.Timeout:
            return True
        except OSError:  # another user's run
            return self.status().get("state") == "running"

    def status(self) -> dict[str, Any]:
        """Returns the content of status.json, or {} if it cannot be read. A resume needs only the checkpoints."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / "status.json").read_bytes()))
        return {}

    def write_status(self, state: State, step: int, steps: int, error: str | None = None) -> None:
        status: dict[str, Any] = {"format": FORMAT, "state": state, "step": step, "steps": steps, "pid": os.getpid()}
        status |= {"versions": _versions(), "error": error and scrubbed(error)}
        status |= {"checkpoint": max(by_step(self.checkpoints), default=None)}
        write_whole(self.path / "status.json", json.dumps(status, indent=2))

    def check_can_start_afresh(self, save_every: int) -> None:
        """Refuses to start from step 0 over the logs of a run whose checkpoints were removed."""
        status = self.status()
        step = status["step"] if isinstance(status.get("step"), int) else 0
        # The first releases did not note the last checkpoint in status.json.
        if status.get("checkpoint", status.get("state") == "finished" or step > save_every):
            raise UserError(
                f"run.dir: {self.path} holds the logs of {step} steps, but its checkpoints are gone, so it cannot be "
                "resumed. Put them back, or choose another folder."
            )

    def write_config(self, config: Config) -> None:
        write_whole(self.path / "config.yaml", dump_yaml(config.model_dump(mode="json")))

    def metrics(self) -> list[Metrics]:
        return parse_metrics(self._metrics.read_bytes()) if self._metrics.exists() else []

    def log_metrics(self, line: Metrics) -> None:
        append(self._metrics, json_lines([line]))

    def episodes(self, log: EpisodeLog, step: int) -> list[dict[str, Any]]:
        file = self.path / log / f"{step_name(step)}.jsonl"
        return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []

    def held_out_episodes(self, line: Metrics) -> list[dict[str, Any]]:
        return self.episodes(held_out_log(line), int(line["step"]))

    def log_episodes(
        self, log: EpisodeLog, step: int, groups: Sequence[Group], advantages: Sequence[Sequence[float]] = ()
    ) -> None:
        records = (
            {
                "group": index,
                "task_id": group.task.id,
                "origin": group.task.origin,
                "prompt": group.task.prompt,
                "images": [self._kept(image) for turn in episode.trajectories[-1:] for image in turn.images],
                "answer": group.task.answer,
                "reply": episode.reply,
                "reward": episode.reward,
                "scores": dict(episode.scores),
                "advantage": advantages[index][sample] if index < len(advantages) else None,
                "stop": episode.stop,
                **({"failed": episode.failed} if episode.reward is None else {}),
                **({"messages": episode.messages} if episode.events else {}),
            }
            for index, group in enumerate(groups)
            for sample, episode in enumerate(group.episodes)
        )
        write_whole(self.path / log / f"{step_name(step)}.jsonl", json_lines(records))

    def log_tasks(self, step: int, tasks: Sequence[Task]) -> None:
        """Writes a step's new tasks as rows of data, so that `tasks/` can be another run's `data.train_files`."""
        rows = []
        for task in tasks:
            row = {**task.extra, "prompt": task.prompt, "answer": task.answer, "origin": task.origin, "id": task.id}
            images = [f"../{self._kept(image)}" for image in image_refs_of(task.images)]
            rows.append(row | ({"images": images} if images else {}))
        if rows:
            write_whole(self.path / "tasks" / f"{step_name(step)}.jsonl", json_lines(rows))

    def cut_metrics_after(self, step: int) -> None:
        write_whole(self._metrics, json_lines(line for line in self.metrics() if line["step"] <= step))

    def cut_logs_after(self, step: int) -> None:
        """Removes what was logged after `step`, so that a resume from there logs no step twice."""
        self.cut_metrics_after(step)
        for log in _STEP_LOGS:
            files = by_step(self.path / log, ".jsonl")
            remove_files(self.path / log, [file.name for logged_step, file in files.items() if logged_step > step])

    def _kept(self, image: ImageRef) -> str:
        """Saves a copy of the image, so that the run can be shown without its data, and returns its relative path."""
        name = f"images/{image.digest}.{'jpg' if image.lossy else 'png'}"
        if not (self.path / name).exists():
            write_whole(self.path / name, encode(image.bounded(None, _KEPT_PIXELS).load(), lossy=image.lossy))
        return name

    def _check_is_ours(self) -> None:
        status = self.status()
        if isinstance(status.get("format"), int):
            check_format(status["format"], self.path)
        elif not any(self.checkpoints.glob("step-*/manifest.json")):
            taken = [name for name in _OWN_NAMES if (self.path / name).exists()]
            if taken:
                raise UserError(
                    f"run.dir: {self.path} is not a run folder, and its {taken[0]} would be overwritten. "
                    "Choose another folder."
                )
