"""Whole runs of a tiny model, and the harness that holds any config to exact resume."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny_reward
import torch

import etude
from etude.api.launch import Result
from etude.config.loading import load_config, replace
from etude.model.state_files import read_tensors
from etude.runs.checkpoints import _seal
from etude.runs.files import by_step
from etude.runs.folder import RunFolder

ROWS = [{"prompt": f"{a}+{b}?", "answer": a + b} for a in range(4) for b in range(4)]

UNREPEATABLE = ("time/", "memory/")

# Eight rows at two a step end an epoch at steps 4 and 8. Every part that has state moves.
EVERYTHING = {
    "run.steps": 9,
    "run.eval_every": 2,
    "algorithm.kl_coef": 0.1,
    "algorithm.kl_target": 0.01,
    "algorithm.reference": {"decay": 0.7, "every": 2},
    "optim.schedule": {
        **{"kind": "plateau", "patience": 1, "cooldown": 1, "threshold": 10, "decay_rate": 0.5},
        **{"warmup_steps": 1, "warmup_lr_init": 1e-3, "noise_range": 3},
    },
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


class Runs:
    def __init__(self, model, folder, store=None):
        self.folder, self._store = folder, store
        self.base = {
            "model": {"path": model, "dtype": "float32", "device": "cpu"},
            "data": {
                "train_files": write_rows(folder / "train.jsonl", ROWS[:8]),
                "val_files": write_rows(folder / "val.jsonl", ROWS[8:13]),
                "rollout_batch_size": 2,
            },
            "rollout": {"group_size": 4, "max_new_tokens": 6},
            "reward": {"path": f"{tiny_reward.__file__}:digits", "in_process": True},
            "optim": {"lr": 3e-3},
            "run": {"steps": 3},
        }

    def config(self, changes=None, name="run"):
        return replace(load_config(self.base), {"run.dir": str(self.folder / name)} | (changes or {}))

    def pairs(self):
        """Settings for rows in which digits are chosen over letters."""
        rows = [row | {"chosen": str(111 * (i % 9 + 1)), "rejected": "abcdef"[i % 4 :]} for i, row in enumerate(ROWS)]
        rows = [{key: value for key, value in row.items() if key != "answer"} for row in rows]
        parts = {"data.train_files": rows[:8], "data.val_files": rows[8:]}
        return {key: write_rows(self.folder / f"{key}.jsonl", part) for key, part in parts.items()}

    def train(self, changes=None, name="run"):
        return etude.train(self.config(changes, name))

    def finished(self, changes=None, name="run"):
        """Leaves the run that `train` would, but copies it if another test has already trained it.

        Call this before the test patches anything, and only with the usual rows and a model that tests share.
        """
        folder = self.folder / name
        key = self.config(changes, name).model_dump_json().replace(str(self.folder), "")
        if key in self._store:
            _copy_run(*self._store[key], folder)
        else:
            self.train(changes, name)
            self._store[key] = shutil.copytree(folder, self.folder.with_name(f"finished-{len(self._store)}")), folder
        return Result(folder, saved_steps(folder)[-1], RunFolder(folder).metrics())

    def yaml(self, changes=None, name="run"):
        """The config as a file, for the command line."""
        file = self.folder / f"{name}.yaml"
        file.write_text(self.config(changes, name).model_dump_json())
        return file

    def assert_resumes_exactly(self, changes):
        """Stops after every step and resumes, at first with an unbroken run's later logs still lying in the folder."""
        moving = {
            key: value for key, value in EVERYTHING.items() if "algorithm" not in changes or "algorithm" not in key
        }
        unbroken = self.train(moving | {"run.save_every": 1, "run.keep_last": 99} | changes, "unbroken")
        assert len({record(unbroken.dir, step)["state"]["weights.safetensors"] for step in (1, 5, 9)}) == 3
        folder = cut_back(unbroken.dir, 1)
        with stopping_after_each_step():
            for step in range(2, unbroken.step + 1):
                assert etude.train(folder).step == step
                assert record(folder)["state"] == record(unbroken.dir, step)["state"], f"resumed for step {step}"
        assert record(folder) == record(unbroken.dir)
        return unbroken


def _copy_run(kept, trained_in, folder):
    """Copies a run that was trained in another test's folder, and makes its paths those of this test."""
    shutil.copytree(kept, folder)
    for file in (folder / "config.yaml", *folder.glob("checkpoints/*/manifest.json")):
        text = file.read_text().replace(str(trained_in.parent), str(folder.parent))
        if file.suffix == ".json":
            manifest = {part: value for part, value in json.loads(text).items() if part != "sha256"}
            text = json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2)
        file.write_text(text)


def cut_back(run, step):
    """A copy without the checkpoints after `step`."""
    folder = shutil.copytree(run, run.with_name(f"from-{step}"))
    for later, checkpoint in by_step(folder / "checkpoints").items():
        if later > step:
            shutil.rmtree(checkpoint)
    return folder


def stopping_after_each_step():
    log_metrics = RunFolder.log_metrics

    def log_and_stop(folder, line):
        log_metrics(folder, line)
        folder.stop_file.touch()

    return mock.patch.object(RunFolder, "log_metrics", log_and_stop)


def assert_same_within_rounding(folder, other):
    """The same episodes, and the same weights, optimiser state and metrics but for the order of sums."""

    def played(run):
        lines = {name: map(json.loads, text.splitlines()) for name, text in record(run)["episodes"].items()}
        return {name: [line | {"advantage": None} for line in own] for name, own in lines.items()}

    assert played(folder) == played(other)
    for line, expected in zip(record(folder)["metrics"], record(other)["metrics"], strict=True):
        assert line == pytest.approx(expected, rel=2e-3, abs=2e-5)
    for name in ("weights", "optimizer", "algorithm", "tuner"):
        ours, theirs = (
            read_tensors(by_step(run / "checkpoints")[saved_steps(run)[-1]], name) for run in (folder, other)
        )
        assert ours.keys() == theirs.keys()
        assert all(ours.pop(key) == theirs.pop(key) for key in list(ours) if key.endswith("/step"))
        if theirs:
            ours, theirs = (torch.cat([own[key].float().flatten() for key in theirs]) for own in (ours, theirs))
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm(), name


def saved_steps(folder):
    return list(by_step(Path(folder) / "checkpoints"))


def record(folder, step=None):
    """All that a run produced, times aside: its logs, and a checksum of each part of the last checkpoint."""
    checkpoint = by_step(folder / "checkpoints")[step or saved_steps(folder)[-1]]
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "state": json.loads((checkpoint / "manifest.json").read_text())["files"],
        "metrics": [
            {name: value for name, value in line.items() if not name.startswith(UNREPEATABLE)} for line in lines
        ],
        "episodes": {str(file.relative_to(folder)): file.read_text() for file in folder.glob("*/step-*.jsonl")},
    }
