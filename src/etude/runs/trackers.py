"""Copies the metrics to TensorBoard, Weights & Biases and MLflow. One that fails is dropped, and the run goes on."""

import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.config.tree import Config
from etude.errors import require_extra
from etude.types import Listener, Metrics

log = logging.getLogger("etude")

_LONGEST_PARAM = 500  # what older MLflow servers allow


class TensorBoard:
    def __init__(self, folder: Path, config: Config, first_step: int, continues: bool) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        self._writer = EventFileWriter(str(folder / "tensorboard"))
        # Tells TensorBoard to forget what an earlier attempt wrote from this step on.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=first_step, session_log=restart))

    def log(self, line: Metrics) -> None:
        values = [self._summary.Value(tag=name, simple_value=value) for name, value in line.items() if name != "step"]
        summary = self._summary(value=values)
        self._writer.add_event(self._event(wall_time=time.time(), step=int(line["step"]), summary=summary))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, config: Config, first_step: int, continues: bool) -> None:
        import wandb

        id_file = folder / "wandb-id.txt"
        if not continues or not id_file.exists():
            taken = (wandb.run and wandb.run.id, id_file.exists() and first_step and id_file.read_text("utf-8"))
            given = os.environ.get("WANDB_RUN_ID")
            id_file.write_text(given if given and given not in taken else uuid.uuid4().hex[:12], encoding="utf-8")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "etude"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            reinit="create_new",  # the user's script may have a run of its own, which stays the current one
            dir=folder,
            config=config.model_dump(mode="json"),
            # wandb's metadata would include the command line, where a key may have been typed.
            settings=wandb.Settings(console="off", silent=True, login_timeout=30, x_disable_meta=True),
        )
        self._run.define_metric("*", step_metric="step")  # wandb's own step counter cannot go back after a resume

    def log(self, line: Metrics) -> None:
        self._run.log(dict(line))

    def close(self) -> None:
        self._run.finish()


class MlFlow:
    """Logs through a client of its own, so that a run which the user's script has started stays the active one."""

    def __init__(self, folder: Path, config: Config, first_step: int, continues: bool) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param

        self._client, self._metric = MlflowClient(), Metric
        id_file = folder / "mlflow-id.txt"
        if continues and id_file.exists():
            self._id = id_file.read_text(encoding="utf-8")
            self._client.update_run(self._id, "RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "etude")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        self._id = self._client.create_run(experiment, run_name=folder.name).info.run_id
        id_file.write_text(self._id, encoding="utf-8")
        settings = [Param(key, str(value)[:_LONGEST_PARAM]) for key, value in _dotted(config.model_dump(mode="json"))]
        self._client.log_batch(self._id, params=settings)

    def log(self, line: Metrics) -> None:
        step, now = int(line["step"]), int(time.time() * 1000)
        # MLflow allows few characters in a name, and a source's name may have any.
        named = {re.sub(r"[^\w./ -]|\.(?=\.)", "_", name): value for name, value in line.items() if name != "step"}
        self._client.log_batch(self._id, [self._metric(name, value, now, step) for name, value in named.items()])

    def close(self) -> None:
        ending = sys.exception()  # a tracker is closed while the error that ends a run is on its way
        self._client.set_terminated(self._id, "FAILED" if isinstance(ending, Exception) else "FINISHED")


def _dotted(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and not key.endswith(("kwargs", "extra_body")):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


KINDS: dict[str, Callable[[Path, Config, int, bool], Listener]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MlFlow,
}


def check_trackers_installed(config: Config) -> None:
    for name in config.run.trackers:
        require_extra(name, name, "run.trackers")


class Trackers:
    def __init__(self, folder: Path, config: Config, first_step: int, *, continues: bool) -> None:
        """Opens the trackers. `continues` is true for a resume, unless the folder is a copy of another run's."""
        self._working: dict[str, Listener] = {}
        self._opened: dict[str, Listener] = {}
        for name in dict.fromkeys(config.run.trackers):
            with self._dropped_on_failure(name):
                self._opened[name] = self._working[name] = KINDS[name](folder, config, first_step, continues)

    def log(self, line: Metrics) -> None:
        for name, tracker in list(self._working.items()):
            with self._dropped_on_failure(name):
                tracker.log(line)

    def close(self) -> None:
        for name, tracker in self._opened.items():
            with self._dropped_on_failure(name):
                tracker.close()

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._working.pop(name, None)
            log.warning(f"The tracker {name} failed, and is dropped: {error}. metrics.jsonl has everything.")
