"""Shows a run's progress: a live bar in a terminal, a line per step elsewhere, and a final summary."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.spinner import Spinner
from rich.text import Text

from etude.runs.folder import RunFolder
from etude.runs.pace import Pace
from etude.runs.summary import held_out_reward, summary
from etude.system.secrets import scrubbed
from etude.types import Metrics

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Goes quiet instead of exiting: Ctrl-C also ends a `tee` that reads the output, and the run must save."""
        self.quiet = True


def _without_secrets(record: logging.LogRecord) -> bool:
    if (message := scrubbed(record.getMessage())) != record.getMessage():
        record.msg, record.args = message, ()
    return True


logging.getLogger("etude").addFilter(_without_secrets)
_notes = _Console(stderr=True, soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Returns `text` ready to print literally, so that it is read neither as markup nor as terminal commands."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style=style)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        _notes.print(plain(("Warning: " if warning else "") + record.getMessage(), "yellow" if warning else ""))


@contextmanager
def notes_on_stderr(silent: bool = False) -> Iterator[None]:
    """Shows Etude's log, unless the program has given that logger a handler or a level of its own."""
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm warns so when a notebook imports transformers
    logger, handler = logging.getLogger("etude"), logging.NullHandler() if silent else _Notes()
    if logger.handlers or logger.level:
        yield
        return
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def waiting(doing: str) -> AbstractContextManager[object]:
    """Returns a context that shows a spinner, in a terminal only.

    It does not redirect stdout or stderr, since a library imported meanwhile would keep the redirected streams.
    """
    if not _notes.is_terminal:
        return nullcontext()
    return Live(Spinner("line", doing), console=_notes, transient=True, redirect_stdout=False, redirect_stderr=False)


def _new_bar() -> Progress:
    columns = (BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    return Progress(*columns, console=_notes, disable=not _notes.is_terminal, refresh_per_second=2)


class TaskProgress:
    """Shows how many of a fixed number of tasks are done: as a bar in a terminal, and a line at a time elsewhere."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._started, self._bar = done, total, monotonic(), _new_bar()
        self._task = self._bar.add_task("sampling", total=total, completed=done)
        self._bar.start()

    def show(self, done: int, note: str) -> None:
        seconds_left = (monotonic() - self._started) * (self._total - done) / (done - self._first)
        text = f"{note}  {timedelta(seconds=round(seconds_left))} left"
        self._bar.update(self._task, completed=done, description=text)
        if self._bar.disable:
            _notes.print(plain(f"task {done:,}/{self._total:,}  {text}"))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


class ProgressDisplay:
    def __init__(self, step: int, steps: int, eval_every: int) -> None:
        self._steps, self._pace = steps, Pace(steps, eval_every)
        self._bar = _new_bar()
        self._task = self._bar.add_task("starting", total=steps, completed=step)
        self._bar.start()

    def log(self, line: Metrics) -> None:
        step = int(line["step"])
        self._pace.observe(line)
        if step:
            text = f"{step_summary(line)}  {line['time/step']:.1f} s a step  {self._pace.left} left"
            self._bar.update(self._task, completed=step, description=text)
            if self._bar.disable:
                _notes.print(plain(f"step {step}/{self._steps}  {text}"))
        if "val/reward" in line:
            sources = [f"{name.removeprefix('val/source/')} {line[name]:.3f}" for name in line if "val/source/" in name]
            by_source = f" ({', '.join(sources)})" if sources else ""
            _notes.print(plain(f"step {step}: held-out reward {held_out_reward(line)}{by_source}", "bold"))
        elif "val/loss" in line:
            _notes.print(plain(f"step {step}: held-out {_fit(line, 'val/')}", "bold"))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def print_summary(folder: RunFolder) -> None:
    console = _Console(soft_wrap=True)
    for paragraph in summary(folder.metrics(), folder.held_out_episodes):
        console.print(plain(f"\n{paragraph.text}", "bold" if paragraph.headline else ""))
    console.print(plain(f"\nRun folder: {folder.path}"))


def step_summary(line: Metrics) -> str:
    """Formats the few metrics that show how a training step went."""
    if "entropy" not in line:
        return _fit(line)
    reward = f"reward {line['reward/mean']:.3f}" if "reward/mean" in line else "reward none"
    if unscored := line.get("reply/unscored"):
        reward += f" ({unscored:.0f} got none)"
    parts = [reward] if "reward/mean" in line or unscored else []
    parts += [f"KL from the teacher {line['teacher/kl']:.3f}"] if "teacher/kl" in line else []
    return "  ".join([*parts, f"length {line['reply/length']:.0f}"])


def _fit(line: Metrics, prefix: str = "") -> str:
    """Formats an offline algorithm's loss and accuracy."""
    return "  ".join(f"{name} {line[prefix + name]:.3f}" for name in ("loss", "accuracy") if prefix + name in line)
