"""Prints what `etude check` finds."""

import json

from etude.config.loading import replace
from etude.config.tree import Config
from etude.libraries import loading_libraries
from etude.runs.display import notes_on_stderr, plain
from etude.runs.opening import inherited_settings
from etude.tasks.locations import check_files_exist


def print_check(config: Config, *, rows_only: bool) -> None:
    check_files_exist(config.data)
    with loading_libraries():  # which a missing file should not wait for
        from etude.check import report, rows
        from etude.preflight import make_plan
        from etude.reward_models import open_grader

    with notes_on_stderr():
        plan = make_plan(replace(config, inherited_settings(config)))
        if rows_only:
            for row in rows(plan):
                print(json.dumps(row))
            return
        with open_grader(plan.config, training=True) as grader:
            for line in report(plan, grader):
                print(plain(line), flush=True)
