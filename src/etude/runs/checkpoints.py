"""Saves, verifies and prunes checkpoint folders. Each is written atomically, and pruning goes by what is on disk."""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from etude.config.tree import RunConfig
from etude.errors import RunError, UserError
from etude.runs.files import by_step, step_name, sync, write_whole
from etude.runs.folder import FORMAT, check_format
from etude.system.removal import remove_empty_folders, remove_files, remove_scratch, sha256_of
from etude.types import Metrics

log = logging.getLogger("etude")

_NO_MANIFEST = "manifest.json is missing or damaged"
_PRUNED = re.compile(r"^pruned-\d+-")
_IN_EVERY_MANIFEST = ("step", "metrics", "origin", "files")
_COARSEST_FILE_TIME = 2.0
"""On some file systems, two changes that are fewer seconds apart than this can leave a file the same times."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    metrics: Metrics
    """The line of metrics.jsonl for this step."""
    origin: dict[str, Any]
    """What it was trained from: the config, and fingerprints of the data, the starting weights and the user's code."""
    files: dict[str, str]
    """Maps each file's name to its SHA-256."""
    before_evaluation: bool = False
    """True if this step's evaluation failed.

    The scores may since have been added to `metrics`, but the saved state does not reflect them.
    """

    @property
    def reward_changed_after(self) -> int | None:
        """The last step that an earlier version of the reward scored, or None if the reward had never changed."""
        return self.origin.get("reward_changed_after")

    def damage(self) -> str | None:
        """Describes the first file that is missing or corrupt, or returns None if all are intact."""
        for name, digest in self.files.items():
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _checksum(self.path / name) != digest:
                return f"{name} does not match its checksum"
        return None


class Checkpoints:
    def __init__(self, folder: Path, config: RunConfig) -> None:
        self._folder, self._config = folder, config

    def newest_sound(self) -> Checkpoint | None:
        """Returns the newest checkpoint that passes its checksums, or None if there is no checkpoint at all."""
        faults: list[str] = []
        for path in reversed(by_step(self._folder).values()):
            checkpoint = _read(path)
            fault = checkpoint.damage() if checkpoint else _NO_MANIFEST
            if checkpoint and fault is None:
                for earlier in faults:
                    log.warning(f"Checkpoint {earlier}. Falling back to {path.name}.")
                return checkpoint
            faults.append(f"{path.name} is damaged: {fault}")
        if faults:
            raise UserError(
                f"No checkpoint in {self._folder} can be used. {'. '.join(faults)}. "
                "Restore one from a copy, or start again in another run.dir."
            )
        return None

    def choose(self, which: str) -> Checkpoint:
        """Returns the checkpoint that `which` names: `last`, `best` or a step's number."""
        paths = by_step(self._folder)
        if not paths:
            raise UserError(f"{self._folder.parent} has no checkpoint yet.")
        if which == "last":
            checkpoint = self.newest_sound()
            assert checkpoint is not None
            return checkpoint
        if which == "best":
            if (checkpoint := self.best()) is None:
                raise UserError(f"No checkpoint has {self._config.best_metric}, so none is the best. Choose last.")
        elif which.isdecimal() and int(which) in paths:
            checkpoint = _read(paths[int(which)])
        else:
            raise UserError(f"There is no checkpoint {which}. Choose from: last, best, {', '.join(map(str, paths))}.")
        if checkpoint is None or (fault := checkpoint.damage()):
            raise UserError(f"Checkpoint {which} is damaged: {fault if checkpoint else _NO_MANIFEST}. Choose another.")
        return checkpoint

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resume from `step` passed over, and clears unfinished work."""
        for later_step, path in by_step(self._folder).items():
            if later_step > step:
                _set_aside(path, "damaged")
        for kind in ("partial", "shards", "old"):
            for leftover in self._folder.glob(f".step-*.{kind}"):
                remove_scratch(leftover)

    def has(self, step: int) -> bool:
        return (self._folder / step_name(step)).exists()

    def place_for_shards(self, step: int) -> Path:
        """Returns the temporary folder that holds the ranks' shards until the step is saved."""
        return self._folder / f".{step_name(step)}.shards"

    def save(
        self,
        step: int,
        metrics: Metrics,
        origin: dict[str, Any],
        write: Callable[[Path], None],
        before_evaluation: bool = False,
    ) -> None:
        final, partial = self._folder / step_name(step), self._folder / f".{step_name(step)}.partial"
        try:
            partial.mkdir(parents=True)
            write(partial)
            files = {file.name: sha256_of(file) for file in sorted(partial.iterdir())}
            manifest = _manifest(Checkpoint(final, step, metrics, origin, files, before_evaluation))
            (partial / "manifest.json").write_text(manifest, encoding="utf-8")
            for path in (*partial.iterdir(), partial):
                sync(path)
            partial.rename(final)
            sync(self._folder)
        except OSError as error:
            remove_scratch(partial)
            kept = [f" {path.name} is intact." for path in by_step(self._folder).values()][-1:]
            raise RunError(
                f"Cannot save step {step} in {self._folder}: {error.strerror or error}.{''.join(kept)} "
                "Make room there, and start the run again."
            ) from error
        finally:
            remove_scratch(self.place_for_shards(step))
        self._prune()

    def replace_metrics(self, step: int, metrics: Metrics, origin: dict[str, Any]) -> None:
        checkpoint = _read(self._folder / step_name(step))
        assert checkpoint is not None
        write_whole(checkpoint.path / "manifest.json", _manifest(replace(checkpoint, metrics=metrics, origin=origin)))
        self._prune()

    def best(self) -> Checkpoint | None:
        """Returns the checkpoint with the best `run.best_metric`, among those that the latest reward scored.

        In a tie, the earliest wins.
        """
        saved = self._readable()
        return self._best_of(saved, saved[-1].reward_changed_after) if saved else None

    def would_be_best(self, metrics: Metrics, reward_changed_after: int | None) -> bool:
        name, sign = self._config.best_metric, 1 if self._config.best_mode == "max" else -1
        best = self._best_of(self._readable(), reward_changed_after)
        return name in metrics and (best is None or sign * metrics[name] > sign * best.metrics[name])

    def _readable(self) -> list[Checkpoint]:
        return list(filter(None, map(_read, by_step(self._folder).values())))

    def _best_of(self, saved: list[Checkpoint], reward_changed_after: int | None) -> Checkpoint | None:
        comparable = (one for one in saved if one.reward_changed_after == reward_changed_after)
        return _best(comparable, self._config.best_metric, self._config.best_mode)

    def _prune(self) -> None:
        """Removes all but the latest checkpoints and the best. What was best by an earlier reward or metric stays."""
        saved, rivals = self._readable(), dict[tuple[Any, ...], list[Checkpoint]]()
        for one in saved:
            run = one.origin["config"]["run"]
            rivals.setdefault((one.reward_changed_after, run["best_metric"], run["best_mode"]), []).append(one)
        assert self._config.keep_last is not None
        kept = [*saved[-self._config.keep_last :], self.best()]
        kept += [_best(alike, *goal[1:]) for goal, alike in list(rivals.items())[:-1]]
        for one in saved:
            if one not in kept and not one.path.is_symlink():
                _set_aside(one.path, "pruned")  # so that a half-deleted folder never has a checkpoint's name
        for pruned in filter(None, map(_read, self._folder.glob("pruned-*"))):
            remove_files(pruned.path, [*pruned.files, "manifest.json"])
            remove_empty_folders([pruned.path])  # it stays if the user has put a file of their own there


def _best(checkpoints: Iterable[Checkpoint], metric: str, mode: str) -> Checkpoint | None:
    scored = [checkpoint for checkpoint in checkpoints if metric in checkpoint.metrics]
    return (max if mode == "max" else min)(scored, key=lambda checkpoint: checkpoint.metrics[metric], default=None)


def _set_aside(path: Path, reason: str) -> Path:
    names = (path.with_name(f"{reason}-{number}-{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _read(path: Path) -> Checkpoint | None:
    with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        manifest = json.loads((path / "manifest.json").read_bytes())
        if manifest.pop("sha256") == _seal(manifest) and _PRUNED.sub("", path.name) == step_name(manifest["step"]):
            check_format(manifest["format"], path)
            parts = {name: manifest[name] for name in _IN_EVERY_MANIFEST}
            return Checkpoint(path, **parts, before_evaluation=manifest.get("before_evaluation", False))
    return None


def _manifest(checkpoint: Checkpoint) -> str:
    manifest = {"format": FORMAT} | {name: getattr(checkpoint, name) for name in _IN_EVERY_MANIFEST}
    if checkpoint.before_evaluation:
        manifest["before_evaluation"] = True
    return json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2)


def _checksum(file: Path) -> str:
    """Returns the file's SHA-256, and does not read it again while it is unchanged.

    A run that starts from another opens that one's checkpoint about ten times, and it may be many gigabytes.
    """
    stat = file.stat()
    if time.time() - max(stat.st_mtime, stat.st_ctime) < _COARSEST_FILE_TIME:
        return sha256_of(file)
    return _checksum_of_version(file.absolute(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=256)
def _checksum_of_version(file: Path, version: tuple[int, ...]) -> str:
    return sha256_of(file)


def _seal(manifest: dict[str, Any]) -> str:
    """Returns the manifest's own checksum."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
