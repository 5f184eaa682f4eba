"""Runs `etude check` on the form, starts the run if it was asked to and the check passes, and words the verdict."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

from etude.errors import UserError
from etude.runs.files import write_whole
from etude.ui import commands
from etude.ui.form import FormResult, Texts
from etude.ui.jobs import Job
from etude.ui.library import Library

NAME = "run.dir"
_SMALLEST_CARD, _LARGEST_CARD = 1, 10_000
_WARNING = re.compile(r"(?im)^warning: *(.*)")
_MEMORY = re.compile(r"(?m)^(?:Quantised:|Memory:|To save memory,|It fits:) .*")


class Check:
    """Holds one press of Check or Start, and belongs to the form as it was then."""

    def __init__(self, library: Library, texts: Texts, draft: FormResult, *, starts: bool, card: str = "") -> None:
        """`card` is the GB of a GPU to plan for. A start ignores it, since the run takes place on this machine."""
        self.card = "" if starts else _checked_size(card.strip())
        self.name, self.starts = texts.get(NAME, "").strip(), starts
        self._library, self._texts, self._draft = library, dict(texts), draft
        self._seen_with = self._texts
        self.job = None if draft.errors else Job(self._carry_out)
        """This is None if the form has errors of its own, so that there was nothing to run."""

    @property
    def running(self) -> bool:
        return self.job is not None and self.job.running

    @property
    def passed(self) -> bool:
        return self.job is not None and not self.job.running and self.job.error is None

    @property
    def warnings(self) -> list[str]:
        return _WARNING.findall(self.job.output) if self.job else []

    @property
    def memory(self) -> list[str]:
        return _MEMORY.findall(self.job.output) if self.job else []

    @property
    def fits(self) -> bool:
        return not any("does not fit" in warning for warning in self.warnings)

    def is_of(self, texts: Texts) -> bool:
        return _filled(texts) == _filled(self._texts)

    def outlasts(self, texts: Texts, has_errors: bool, card: str) -> bool:
        """Returns whether the verdict is still to be shown, now that the form has these texts.

        A start goes on while the form is edited, and its verdict then stays until the next edit.
        """
        if (self.passed and not self.starts) if has_errors else self.job is None:  # a file has gone, or has come
            return False
        if not self.starts and card.strip() != self.card:
            return False
        if self.starts and self.running:
            self._seen_with = dict(texts)
        ignored = {NAME: ""} if self.starts and self.passed else {}  # the form moves on to the next name
        return _filled({**texts, **ignored}) == _filled({**self._seen_with, **ignored})

    def cancel(self) -> None:
        if self.job:
            self.job.cancel()

    def _carry_out(self, job: Job) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_whole(file := Path(folder) / commands.CONFIG, self._draft.yaml)
            job.run("check", file, *([f"--memory={self.card}"] if self.card else []), secrets=self._draft.secrets)
        with self._library.lock:
            if self.starts and not job.cancelled:
                self._library.start(self.name, self._draft.yaml, self._draft.secrets)


def _checked_size(card: str) -> str:
    with suppress(ValueError):
        if not card or _SMALLEST_CARD <= float(card) <= _LARGEST_CARD:
            return card
    raise UserError(f"A GPU's size is a number of GB from {_SMALLEST_CARD} to {_LARGEST_CARD:,}, such as 24.")


def _filled(texts: Texts) -> dict[str, str]:
    return {key: text.strip() for key, text in texts.items() if text.strip()}
