"""The failures that Etude explains in words instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, file or command. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run that started well cannot go on."""


class Diverged(RunError):
    """The weights may be ruined, so they must not displace a sound checkpoint."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or lists them all when none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
