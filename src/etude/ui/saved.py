"""Lists a run's checkpoints as they are now, and tells one model from another that had the same name and step."""

import json
from contextlib import suppress
from dataclasses import dataclass

from etude.errors import UserError
from etude.runs.checkpoints import Checkpoints
from etude.runs.files import by_step, step_name
from etude.ui.seen_run import SeenRun


@dataclass(frozen=True)
class Choice:
    which: str
    """This is `last`, `best` or the step's number."""
    step: int

    @property
    def label(self) -> str:
        return f"step {self.step}" if self.which.isdecimal() else f"{self.which} (step {self.step})"


def saved_steps(run: SeenRun) -> list[int]:
    with suppress(UserError):  # the folder is a link that leads elsewhere
        return list(by_step(run.file("checkpoints")))
    return []


def choices_of(run: SeenRun) -> dict[str, Choice]:
    """Maps each way to name one of the run's checkpoints to that checkpoint."""
    if not (steps := saved_steps(run)):
        return {}
    best = Checkpoints(run.file("checkpoints"), run.config.run).best() if run.config else None
    named = [Choice("last", steps[-1]), *([Choice("best", best.step)] if best else [])]
    return {choice.which: choice for choice in (*named, *(Choice(str(step), step) for step in reversed(steps)))}


def fingerprints(run: SeenRun, step: int) -> tuple[str, str]:
    """Returns a text that identifies the run's starting model, and one that identifies its model at `step`."""
    try:
        manifest = json.loads(run.file(f"checkpoints/{step_name(step)}/manifest.json").read_bytes())
        start = json.dumps([str(run.path), manifest["origin"]], sort_keys=True)
        return start, json.dumps([start, step, manifest["files"]], sort_keys=True)
    except (OSError, ValueError, LookupError, TypeError):
        raise UserError(
            f"The checkpoint of step {step} is damaged, or has just been removed. Choose another."
        ) from None
