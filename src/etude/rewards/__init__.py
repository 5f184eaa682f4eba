"""Scores replies: built-in rewards, the user's own in five calling conventions, and the processes that run them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude.rewards.mathematics import math_answer

__all__ = ["math_answer"]


def __getattr__(name: str) -> Any:
    """Imports the maths reward when it is first used, since a worker for any other reward starts sooner without it."""
    if name != "math_answer":
        raise AttributeError(f"module 'etude.rewards' has no attribute {name!r}")
    from etude.rewards.mathematics import math_answer

    return math_answer
