"""Prints what `etude check` finds."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.config.loading import replace
from etude.config.tree import Config
from etude.data.readers.locations import check_files_exist
from etude.errors import UserError
from etude.loading.libraries import loading_libraries
from etude.runs.checkpoints import Checkpoint, Checkpoints
from etude.runs.display import notes_on_stderr, plain
from etude.runs.folder import RunFolder
from etude.runs.opening import inherited_settings
from etude.runs.resuming import continued
from etude.runs.trackers import check_trackers_installed

log = logging.getLogger("etude")


def print_memory(config: Config, card_gb: float) -> None:
    """Prints whether a model would fit a card, for a config that has no tasks."""
    with loading_libraries():
        from etude.api.fitting import describe_memory
        from etude.loading.plan import plan_memory

    with notes_on_stderr():
        memory = plan_memory(config, card_gb)
        reply = "" if config.algorithm.row_format else f", and replies of {config.rollout.most_actions:,}"
        print(f"There are no tasks, so this assumes rows of {memory.longest_prompt:,} tokens{reply}")
        for line in describe_memory(memory):
            print(plain(line))


def print_check(config: Config, *, rows_only: bool, card_gb: float | None = None) -> None:
    check_files_exist(config.data)
    check_trackers_installed(config)
    with loading_libraries():  # after the file check, so that a missing file is reported at once
        from etude.api.check import report, rows
        from etude.loading.plan import make_plan
        from etude.loading.reward_models import open_grader

    with notes_on_stderr():
        resumed = None
        with _refusal_as_warning():
            if checkpoint := _checkpoint_of(config):
                config, resumed = continued(config, checkpoint.origin["config"]), checkpoint
        plan = make_plan(config if resumed else replace(config, inherited_settings(config)), card_gb=card_gb)
        if resumed:
            with _refusal_as_warning():
                plan.check_same_tasks(resumed)
        if rows_only:
            for row in rows(plan):
                print(json.dumps(row))
            return
        with open_grader(plan.config, training=True) as grader:
            for line in report(plan, grader):
                print(plain(line), flush=True)


def _checkpoint_of(config: Config) -> Checkpoint | None:
    folder = config.run.dir
    return Checkpoints(RunFolder(Path(folder)).checkpoints, config.run).newest_sound() if folder else None


@contextmanager
def _refusal_as_warning() -> Iterator[None]:
    """Turns a refusal to resume into a warning, since the settings may be meant for a new run."""
    try:
        yield
    except UserError as error:
        log.warning(f"`etude train` would not resume. {error}")
