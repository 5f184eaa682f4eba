"""Starts or resumes a run as one of its ranks, and leaves its folder in order however it ends."""

import logging
import os
import shlex
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config.loading import replace
from etude.config.tree import Config
from etude.distributed.ranks import Ranks
from etude.errors import Diverged, RunError, UserError
from etude.loading.libraries import loading_libraries
from etude.runs import resuming
from etude.runs.advice import Advice
from etude.runs.callbacks import Callbacks
from etude.runs.checkpoints import Checkpoint, Checkpoints
from etude.runs.curves import draw_curves
from etude.runs.digests import has_same_reward
from etude.runs.display import ProgressDisplay, notes_on_stderr, print_summary
from etude.runs.files import by_step
from etude.runs.folder import RunFolder
from etude.runs.metric_names import check_metrics_are_measured
from etude.runs.notebook import NotebookDisplay, in_a_notebook
from etude.runs.opening import inherited_settings, is_run, mark_as_started_from
from etude.runs.starting_copy import keep_starting_run
from etude.runs.stopping import StopRequest
from etude.runs.trackers import Trackers, check_trackers_installed
from etude.types import Listener

if TYPE_CHECKING:
    from etude.loading.plan import Plan
    from etude.training.trainer import Trainer

log = logging.getLogger("etude")


@dataclass(frozen=True)
class Ending:
    """How a run ended: its folder, its last step, and the signal that stopped it, if any."""

    folder: Path
    step: int
    signal: int | None

    def pass_signal_on(self) -> None:
        """Raises again the signal that stopped the run, which was meant for the whole program and was only delayed."""
        if self.signal is not None:
            signal.raise_signal(self.signal)


def train_as(config: Config, ranks: Ranks, callbacks: Callbacks | None = None) -> Ending:
    """Runs the training loop as one rank. Only rank 0 prints, and writes to the run folder."""
    with ExitStack() as open_parts:
        open_parts.enter_context(notes_on_stderr(silent=not ranks.is_rank_zero))
        folder = RunFolder(ranks.on_rank_zero(lambda: folder_of(config)))
        ranks.on_rank_zero(lambda: open_parts.enter_context(folder.claimed()))
        ranks.on_rank_zero(lambda: open_parts.enter_context(folder.notes.listening()))
        run, is_copy = _start(replace(config, {"run.dir": str(folder.path)}), folder, ranks, open_parts)
        stop_request = StopRequest(folder.stop_file, silent=not ranks.is_rank_zero)
        with stop_request.listening():
            if ranks.is_rank_zero:
                _leave_as_it_is(run) if run.done else _carry_out(run, stop_request, is_copy, callbacks or Callbacks())
                _say_how_it_ended(run)
            elif not run.done:
                _loop(run, stop_request)
    return Ending(folder.path, run.step, stop_request.signal if ranks.is_rank_zero else None)


def folder_of(config: Config) -> Path:
    """Returns `run.dir`, or else a new folder under ./runs that is named for the model and the time."""
    if config.run.dir:
        return Path(config.run.dir)
    name = f"{Path(config.model.path).name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path.cwd() / "runs" / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not path.exists())


def _start(config: Config, folder: RunFolder, ranks: Ranks, open_parts: ExitStack) -> tuple["Trainer", bool]:
    """Checks the config and builds the trainer, restored from the newest checkpoint if there is one.

    Also returns whether the folder is a copy of a run that still exists. If a check fails, no files are left behind.
    """
    ranks.on_rank_zero(lambda: check_trackers_installed(config))
    checkpoint = ranks.on_rank_zero(Checkpoints(folder.checkpoints, config.run).newest_sound)
    if checkpoint:
        config = resuming.continued(config, checkpoint.origin["config"])
        if not config.run.epochs and config.run.steps < checkpoint.step:
            config = replace(config, {"run.steps": checkpoint.step})
    else:
        ranks.on_rank_zero(lambda: folder.check_can_start_afresh(config.run.save_every))
        ranks.on_rank_zero(lambda: keep_starting_run(Path(config.model.path), folder, open_parts))
        config = replace(config, ranks.on_rank_zero(lambda: inherited_settings(config)))

    # torch takes seconds to import, and the mistakes above should not wait for it.
    log.info(f"Preparing to train {config.model.path}.")
    with loading_libraries(silent=True):
        from etude.api.check import warn_before_training
        from etude.loading.reward_models import open_grader
        from etude.training.build import build_run

    plan = _shared_plan(config, folder, ranks)
    config = plan.config
    if checkpoint:
        plan.check_same_tasks(checkpoint)
    grader = ranks.each(lambda: open_parts.enter_context(open_grader(config, training=True, ranks=ranks)))
    ranks.on_rank_zero(lambda: warn_before_training(plan, grader))
    run = build_run(plan, grader, folder, ranks, open_parts)
    if any(other != run.origin["weights"] for other in ranks.gather(lambda: run.origin["weights"])):
        raise UserError("model.path does not hold the same weights on every machine.")
    if checkpoint is None:
        if folder.status():
            log.info("The run in this folder ended before its first checkpoint, so it starts again.")
        return run, False
    _resume(run, checkpoint)
    saved_in = Path(checkpoint.origin["config"]["run"]["dir"])
    return run, is_run(saved_in) and not saved_in.samefile(folder.path)


def _resume(run: "Trainer", checkpoint: Checkpoint) -> None:
    config, ranks = run.config, run.ranks
    resuming.check_fingerprint("weights", run.origin["weights"], config, checkpoint.origin)
    if "teacher" in run.origin:
        resuming.check_fingerprint("teacher", run.origin["teacher"], config, checkpoint.origin)
    ranks.each(lambda: run.restore(checkpoint))
    if reward_changed := not ranks.on_rank_zero(lambda: has_same_reward(config, run.origin, checkpoint.origin)):
        run.start_records_afresh()
    changes = resuming.all_changes(config, run.origin, checkpoint.origin)
    if run.done:
        log.warning(
            f"This run already ended at step {run.step}, so nothing is trained{changes and f' ({changes})'}. "
            "To go on, raise run.steps. To start afresh, choose another run.dir."
        )
        return
    log.info(f"Resuming from step {run.step}.{changes and f' Changed from here on: {changes}.'}")
    if run.owes_evaluation:
        log.info("That step's evaluation had failed, and is tried again.")
    if reward_changed:
        log.info(
            "The reward has changed, so the best checkpoint, early stopping and the schedule's record start afresh."
        )
    else:  # a new reward may have other parts
        measured = ranks.on_rank_zero(lambda: {name for line in run.folder.metrics() for name in line})
        check_metrics_are_measured(config, measured)


def _shared_plan(config: Config, folder: RunFolder, ranks: Ranks) -> "Plan":
    """Makes the plan on every rank.

    Rank 0 goes first, so that rows are prepared only once, and the other ranks adopt the settings that it chose for the
    hardware.
    """
    from etude.loading.plan import make_plan

    first = ranks.each(lambda: make_plan(config, on_this_machine=ranks.on_this_machine) if ranks.is_rank_zero else None)
    saved, tasks = ranks.on_rank_zero(lambda: first and (first.config.model_dump(mode="json"), first.data_fingerprint))  # type: ignore[misc]

    def own_plan() -> "Plan":
        if not folder.path.exists():
            raise UserError(
                f"run.dir: process {ranks.rank} does not see {folder.path}. Choose a folder that all machines share."
            )
        plan = first or make_plan(resuming.continued(config, saved))
        if not first and plan.data_fingerprint != tasks:
            raise UserError(
                f"Process {ranks.rank} has different tasks from process 0. Give every machine the same data."
            )
        return plan

    return ranks.each(own_plan)


def _loop(run: "Trainer", stop_request: StopRequest) -> None:
    from etude.training.loop import train_until_done

    with run.ranks.detecting_lost_ranks():
        train_until_done(run, stop_request)


def _leave_as_it_is(run: "Trainer") -> None:
    """Changes nothing in a run that has already ended, unless it was killed before it could say so in status.json."""
    if run.folder.status().get("state") != "finished" and run.folder.status().get("step", run.step) == run.step:
        _draw(run.folder)
        run.folder.write_status("finished", run.step, max(run.step, run.config.run.steps))


def _carry_out(run: "Trainer", stop_request: StopRequest, is_copy: bool, callbacks: Callbacks) -> None:
    """Runs the loop on rank 0, with the display, the trackers and the callbacks, and keeps status.json up to date."""
    folder, steps = run.folder, max(run.step, run.config.run.steps)
    first_step = run.step + 1 if run.step and not run.owes_evaluation else run.step
    try:
        with ExitStack() as listeners:
            folder.write_status("running", run.step, steps)
            folder.write_config(run.config)
            mark_as_started_from(run.config)
            run.checkpoints.set_aside_after(run.step)
            folder.cut_logs_after(run.step or -1)
            folder.notes.begin_writing(lambda: run.step)
            if run.owes_evaluation:  # the step's line is written again, with its scores
                folder.cut_metrics_after(run.step - 1)
            place = (run.step, steps, run.config.run.eval_every)
            display: Listener = (
                NotebookDisplay(folder.metrics(), *place) if in_a_notebook() else ProgressDisplay(*place)
            )
            callbacks.attach(folder.path, folder.stop_file.touch)
            advice = Advice(run.config, folder.metrics())
            trackers = Trackers(folder.path, run.config, first_step, continues=bool(run.step) and not is_copy)
            for listener in (trackers, display, advice, callbacks):
                run.listeners.append(listeners.enter_context(closing(listener)))
            _loop(run, stop_request)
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
    except Exception as error:  # a failed plot must not fail the run
        log.warning(f"curves.png was not drawn: {error}")


def _say_how_it_ended(run: "Trainer") -> None:
    settings = run.config.run
    print_summary(run.folder)
    if run.early_stopping.due:
        log.info(f"Ended early: {settings.best_metric} had no new best in {settings.early_stop_patience} evaluations.")
    elif not run.done:
        command = f"etude train {_quoted(str(run.folder.path))}"
        if not all(isinstance(path, str) for path in run.config.user_code):  # a config file cannot hold Python objects
            command = "the same call, with this run.dir"
        log.info(f"Stopped after step {run.step}. To continue: {command}")


def _quoted(word: str) -> str:
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)
