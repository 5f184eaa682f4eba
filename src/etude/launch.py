"""Starts or resumes a run in this process, and leaves its folder in order however it ends."""

import logging
import shlex
import shutil
import signal
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config.loading import ConfigSource, load_config, replace
from etude.config.tree import Config
from etude.errors import Diverged, RunError, UserError
from etude.runs import resuming
from etude.runs.advice import Advice
from etude.runs.checkpoints import Checkpoints
from etude.runs.curves import draw_curves
from etude.runs.display import ProgressDisplay, notes_on_stderr, print_summary
from etude.runs.files import by_step
from etude.runs.folder import STARTING_RUN, RunFolder
from etude.runs.opening import is_run, keep_starting_run
from etude.runs.stopping import StopRequest
from etude.runs.trackers import Trackers
from etude.tasks.loading import check_files_exist
from etude.types import Metrics

if TYPE_CHECKING:
    from etude.run import Run

log = logging.getLogger("etude")


@dataclass(frozen=True)
class Result:
    dir: Path
    """The run folder."""
    step: int
    """The last step taken."""
    metrics: list[Metrics]
    """The lines of metrics.jsonl."""


def train(config: ConfigSource) -> Result:
    """Trains, or resumes if `run.dir` holds a run.

    `config` is a `Config`, a dictionary, or the path of a YAML file or a run folder, or the name of a recipe. A mistake
    in it raises `UserError`, and a run that cannot go on `RunError`. Ctrl-C and SIGTERM first finish the step and save.
    """
    settings = load_config(config)
    check_files_exist(settings.data)
    folder = RunFolder(Path(settings.run.dir) if settings.run.dir else _unused_folder(settings))
    stop_request = StopRequest(folder.stop_file)
    with notes_on_stderr(), folder.claimed(), ExitStack() as open_parts:
        run = _start(replace(settings, {"run.dir": str(folder.path)}), folder, open_parts)
        with stop_request.listening():
            _carry_out(run, stop_request)
        _say_how_it_ended(run)
    if stop_request.signal is not None:
        signal.raise_signal(stop_request.signal)  # it was meant for the whole program, and has only been put off
    return Result(folder.path, run.step, folder.metrics())


def _start(config: Config, folder: RunFolder, open_parts: ExitStack) -> "Run":
    """Leaves nothing behind unless every check passes."""
    checkpoint = Checkpoints(folder.checkpoints, config.run).newest_sound()
    if checkpoint:
        config = resuming.continued(config, checkpoint.origin["config"])
        if not config.run.epochs and config.run.steps < checkpoint.step:
            config = replace(config, {"run.steps": checkpoint.step})
    else:
        _keep_starting_run(Path(config.model.path), folder, open_parts)

    # torch takes seconds to import, and the mistakes above should not wait for it.
    from etude.build import build_run
    from etude.check import warn_before_training
    from etude.preflight import make_plan
    from etude.reward_models import open_grader

    plan = make_plan(config)
    config = plan.config
    if checkpoint:
        resuming.check_fingerprint("data", plan.data_fingerprint, config, checkpoint.origin)
    grader = open_parts.enter_context(open_grader(config, training=True))
    warn_before_training(plan, grader)
    run = build_run(plan, grader, folder)
    if checkpoint:
        resuming.check_fingerprint("weights", run.origin["weights"], config, checkpoint.origin)
        run.restore(checkpoint)
        changes = resuming.changes_since(config, checkpoint.origin["config"])
        if run.done:
            log.warning(
                f"This run already ended at step {run.step}, so nothing is trained{changes and f' ({changes})'}. "
                "To go on, raise run.steps. To start afresh, choose another run.dir."
            )
        else:
            log.info(f"Resuming from step {run.step}.{changes and f' Changed from here on: {changes}.'}")
    elif folder.status():
        log.info("The run in this folder ended before its first checkpoint, so it starts again.")
    return run


def _keep_starting_run(model: Path, folder: RunFolder, open_parts: ExitStack) -> None:
    def remove() -> None:
        shutil.rmtree(folder.path / STARTING_RUN, ignore_errors=True)

    if is_run(model):
        remove()  # an earlier attempt's
        open_parts.callback(lambda: None if folder.status() else remove())
        try:
            keep_starting_run(model, folder.path)
        except OSError as error:
            raise UserError(f"model.path: cannot copy the last checkpoint of {model}: {error}") from error
    elif is_run(folder.path / STARTING_RUN):
        remove()


def _carry_out(run: "Run", stop_request: StopRequest) -> None:
    from etude.loop import train_until_done

    folder, steps = run.folder, run.config.run.steps
    first_step = run.step + 1 if run.step else 0
    try:
        with ExitStack() as listeners:
            folder.write_status("running", run.step, steps)
            if not run.done:
                folder.write_config(run.config)
            run.checkpoints.set_aside_after(run.step)
            folder.cut_logs_after(first_step - 1)
            display = ProgressDisplay(run.step, steps, run.config.run.eval_every)
            advice = Advice(run.config, folder.metrics())
            for listener in (Trackers(folder.path, run.config, first_step), display, advice):
                run.listeners.append(listeners.enter_context(closing(listener)))
            train_until_done(run, stop_request)
    except KeyboardInterrupt:
        folder.write_status("stopped", run.step, steps)
        raise
    except Exception as error:
        explained = isinstance(error, UserError | RunError)
        with suppress(OSError):  # a full disk may be the cause
            folder.write_status("failed", run.step, steps, str(error) if explained else repr(error))
        _draw(folder)
        if isinstance(error, Diverged):
            steps_saved = ", ".join(map(str, by_step(folder.checkpoints))) or "none"
            raise Diverged(f"{error} The weights were not saved. Checkpoints: {steps_saved}.") from error
        if isinstance(error, OSError):
            raise RunError(f"The run stopped on a file error: {error}. Its checkpoints are intact.") from error
        raise
    _draw(folder)
    folder.write_status("finished" if run.done else "stopped", run.step, steps)


def _draw(folder: RunFolder) -> None:
    try:
        draw_curves(folder.metrics(), folder.path / "curves.png")
    except Exception as error:  # a picture is not worth a run
        log.warning(f"curves.png was not drawn: {error}")


def _say_how_it_ended(run: "Run") -> None:
    settings = run.config.run
    print_summary(run.folder)
    if run.early_stopping.due:
        log.info(f"Ended early: {settings.best_metric} had no new best in {settings.early_stop_patience} evaluations.")
    elif not run.done:
        command = f"etude train {shlex.quote(str(run.folder.path))}"
        paths = [getattr(run.config.data.generator, "path", ""), *(reward.path for reward in run.config.reward)]
        paths += [*run.config.rollout.tools, getattr(run.config.rollout.env, "path", "")]
        paths += [getattr(run.config.algorithm, part, None) or "" for part in ("advantage", "loss")]
        if not all(isinstance(path, str) for path in paths):  # which a config file cannot hold
            command = "the same call, with this run.dir"
        log.info(f"Stopped after step {run.step}. To continue: {command}")


def _unused_folder(config: Config) -> Path:
    name = f"{Path(config.model.path).name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path.cwd() / "runs" / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not path.exists())
