"""The failures that Etude explains in words instead of a traceback."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class UserError(ValueError):
    """A mistake in a config, file or command. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run has started, but cannot go on."""


class Abandoned(RunError):
    """Work was given up, so that the run can be saved before a scheduler kills it."""


class Unsaveable(RunError):
    """An error after which the run must end without saving another checkpoint."""


class Diverged(Unsaveable):
    """Training has diverged. The weights may be ruined, so they must not replace a good checkpoint."""


class RankLost(Unsaveable):
    def __init__(self, cause: str = "One of the run's processes is gone.") -> None:
        super().__init__(cause)

    def __str__(self) -> str:
        return f"{self.args[0]} The checkpoints are intact, and the same command resumes from the last."


class UnusableRow(Exception):
    """A row is well formed but holds no task, so it is dropped and counted. The message says why."""


def require_extra(extra: str, module: str, feature: str) -> None:
    """Raises a `UserError` that says what to install, if `module` is missing.

    The message names the extra's own packages, since a package called etude on an index may not be this one.
    """
    from importlib.metadata import requires

    if find_spec(module) is None:
        wanted = [line.partition(";")[0] for line in requires("etude") or () if line.endswith(f'== "{extra}"')]
        raise UserError(f"{feature} needs {module}. Run: pip install " + " ".join(f'"{one}"' for one in wanted))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the choice nearest to `word`, or lists all choices if none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
