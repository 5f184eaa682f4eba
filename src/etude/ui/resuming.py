"""Resumes a run from the page, with any changes to its settings, unless a check refuses that."""

import shlex
from pathlib import Path

from etude.config.loading import load_config
from etude.errors import UserError
from etude.ui import form
from etude.ui.faults import missing_files
from etude.ui.jobs import Job
from etude.ui.library import Library
from etude.ui.seen_run import SeenRun, started_at


def proposed_end(run: SeenRun) -> int:
    return run.steps * (2 if run.state == "finished" and run.step >= run.steps else 1)


class Resumptions:
    """Holds the check that each run's resume is waiting for, or was refused by."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._checks: dict[Path, tuple[int, str, Job]] = {}

    def check_of(self, run: SeenRun, changes: str) -> Job | None:
        """Returns the run's check. A refusal is forgotten once the run starts, or other changes are typed."""
        started, checked, job = self._checks.get(run.path, (0, "", None))
        is_current = started == started_at(run.path) and not run.live and changes == checked
        return job if job and (job.running or (job.error and is_current)) else None

    def begin(self, run: SeenRun, until: str, changes: str) -> None:
        """Resumes at once if the settings are those that the run has trained with, and otherwise after a check."""
        if (earlier := self.check_of(run, changes)) and earlier.running:
            raise UserError(f"{run.name} is being checked, and will then go on.")
        self._checks.pop(run.path, None)
        if until.strip() and not until.strip().isdecimal():
            raise UserError("“Until step” takes a whole number.")
        steps, typed = int(until) if until.strip() else None, form.FormResult(_words(changes))
        secrets, concealed = typed.secrets, list(map(form.without_secrets, typed.overrides))
        source, overrides = run.resumption(steps, concealed)
        if missing := list(missing_files(load_config(source, overrides))):
            raise UserError("\n".join(missing))
        if not concealed and run.status:
            run.resume(steps)
            return

        def check_then_resume(job: Job) -> None:
            job.run("check", source, *overrides, secrets=run.secrets | secrets)
            if refusal := job.output.partition("`etude train` would not resume. ")[2]:
                raise UserError(refusal.partition("\n")[0])
            with self._library.lock:
                self._library.open(run.name).resume(steps, concealed, secrets)

        self._checks[run.path] = (started_at(run.path), changes, Job(check_then_resume))


def _words(changes: str) -> list[str]:
    """Splits `key=value` pairs at spaces outside quotes. A backslash stays, since it may be part of a path."""
    words = shlex.shlex(changes, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        return list(words)
    except ValueError:
        raise UserError("A quote in the changes is never closed.") from None
