"""Keeps the warnings and other notes that a run prints in its folder, so that the web page can show them too."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from etude.runs.files import append, json_lines, write_whole
from etude.system.secrets import scrubbed

NOTES = "printed.jsonl"


@dataclass(frozen=True)
class Note:
    after_step: int
    warning: bool
    text: str


def read_notes(file: Path) -> list[Note]:
    """Returns the notes in a file, without any line that is damaged. Runs of earlier releases have no such file."""
    notes = []
    with suppress(OSError):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError, TypeError, LookupError):
                fields = json.loads(line)
                notes.append(Note(int(fields["after_step"]), bool(fields["warning"]), str(fields["text"])))
    return notes


class Recorder:
    """Holds what Etude logs until training begins, since a command that trains nothing must leave no file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._held: list[Note] = []
        self._step: Callable[[], int] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("etude")
        logger.addFilter(self._hear)  # a handler would change how a program's own logging prints
        try:
            yield
        finally:
            logger.removeFilter(self._hear)

    def begin_writing(self, step: Callable[[], int]) -> None:
        """Writes the notes from now on. `step` gives the last finished step, and older notes from there on are cut."""
        earlier = [note for note in read_notes(self._file) if note.after_step < step()]
        held = [replace(note, after_step=step()) for note in self._held]
        write_whole(self._file, json_lines(map(asdict, [*earlier, *held])))
        self._step = step

    def _hear(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.INFO:
            note = Note(0, record.levelno >= logging.WARNING, scrubbed(record.getMessage()))
            if self._step is None:
                self._held.append(note)
            else:
                with suppress(OSError):  # a full disk is reported by whatever cannot do without it
                    append(self._file, json_lines([asdict(replace(note, after_step=self._step()))]))
        return True
