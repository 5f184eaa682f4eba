"""Gathers what the terminal says of a run: its warnings, its other notes, and the summary at its end."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from etude.runs.advice import advice
from etude.runs.folder import held_out_log
from etude.runs.notes import NOTES, Note, read_notes
from etude.runs.summary import Paragraph, summary
from etude.system.secrets import scrubbed
from etude.ui.episodes import records
from etude.ui.seen_run import SeenRun, version_of
from etude.ui.wording import for_the_page

_STEP = re.compile(r"\A[Ss]tep \d+")


@dataclass(frozen=True)
class Remark:
    text: str
    after_step: int = 0
    times: int = 1


def warnings_of(run: SeenRun) -> list[Remark]:
    """Returns the warnings that the run printed, and any more that its metrics call for, as an older run's may."""
    printed = _printed(file := run.file(NOTES), version_of(file), True)
    texts = advice(run.config, run.lines) if run.config else []
    if not file.exists() and any(line.get("reward/errors") for line in run.lines):
        texts.append("The reward failed on some replies. They are counted in reward/errors.")
    return [*printed, *(Remark(text) for text in texts if all(text != remark.text for remark in printed))]


def notes_of(run: SeenRun) -> list[Remark]:
    return _printed(file := run.file(NOTES), version_of(file), False)


def summary_of(run: SeenRun) -> list[Paragraph]:
    if run.state not in ("finished", "stopped"):
        return []
    lines = sorted({line["step"]: line for line in run.lines + run.evaluations}.items())
    found = summary([line for _, line in lines], lambda line: list(records(run, held_out_log(line), int(line["step"]))))
    early = [Paragraph(note.text) for note in notes_of(run) if note.text.startswith("Ended early")]
    return [*found, *early[-1:]]


@lru_cache(maxsize=1024)
def _printed(file: Path, version: tuple[int, int], warnings: bool) -> list[Remark]:
    """Returns the file's warnings, or else its other notes. Those that differ only in their step count as one."""
    alike: dict[str, list[Note]] = {}
    for note in read_notes(file):
        if note.warning == warnings:
            alike.setdefault(_STEP.sub("", note.text), []).append(note)
    return [Remark(for_the_page(scrubbed(own[-1].text)), own[-1].after_step, len(own)) for own in alike.values()]
