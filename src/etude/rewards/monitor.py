"""Watches for the two ways that a reward fails quietly: it keeps raising, or it never varies."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from etude.errors import RunError

log = logging.getLogger("etude")

_FAILING_SHARE = 0.5
_FAILING_BATCHES = 3
_CONSTANT_BATCHES = 3
_STORED_NAMES = {
    "first_errors": "first_errors",
    "batches": "batches",
    "failing_streaks": "failing_streaks",
    "values": "values",
}
"""Maps each key in a checkpoint, which must not change, to the field of `Monitor` that it holds."""


@dataclass
class Monitor:
    first_errors: dict[str, str] = field(default_factory=dict)
    """Maps each reward's name to its first error."""
    batches: dict[str, int] = field(default_factory=dict)
    """Maps each phase to its batch count.

    Training and validation are separate, so that one cannot hide the other's errors.
    """
    failing_streaks: dict[str, list[str]] = field(default_factory=dict)
    """Maps each phase to the first error of each batch in its current streak of failing batches."""
    values: dict[str, list[float]] = field(default_factory=dict)
    """Maps each reward part to its first two different scores."""

    def record_errors(self, errors: Sequence[Mapping[str, str]], phase: str) -> None:
        """Records each episode's errors, keyed by reward.

        Logs each reward's first error, and raises if errors persist.
        """
        failed = [by_reward for by_reward in errors if by_reward]
        self.batches[phase] = self.batches.get(phase, 0) + 1
        streak = self.failing_streaks.setdefault(phase, [])
        if len(failed) < _FAILING_SHARE * len(errors):
            streak.clear()
        else:
            name, error = next(iter(failed[0].items()))
            streak.append(f"The first error, from {name}:\n{error}")
        if self.batches[phase] == 1 and len(failed) == len(errors):
            raise RunError(f"The reward failed on every episode of the first {phase} batch. {streak[0]}")
        if len(streak) >= _FAILING_BATCHES:
            first = streak[0]
            streak.clear()  # a failed evaluation is saved with this record, and the fixed run should start clean
            raise RunError(
                f"The reward failed on half or more episodes of {_FAILING_BATCHES} {phase} batches in a row. {first}"
            )
        for by_reward in failed:
            for name, error in by_reward.items():
                if name not in self.first_errors:
                    self.first_errors[name] = error
                    log.warning(
                        "Reward %s failed. Such an episode is trained on as the worst of its batch, and is counted in "
                        "reward/errors. The first error:\n%s",
                        name,
                        error,
                    )

    def record_scores(self, scores: Sequence[Mapping[str, float]], rewards: Sequence[str]) -> None:
        """Records the scores of a training batch's episodes, and warns once about each part that has not varied."""
        if self.batches["training"] > _CONSTANT_BATCHES:
            return
        for name in rewards:
            self.values.setdefault(name, [])
        for by_part in scores:
            for part, score in by_part.items():
                seen = self.values.setdefault(part, [])
                if len(seen) < 2 and score not in seen:
                    seen.append(score)
        if self.batches["training"] == _CONSTANT_BATCHES:
            for part, seen in self.values.items():
                if len(seen) < 2:
                    log.warning(
                        "Reward part %s never varies: it gave %s in the first %d batches, so it teaches nothing yet. "
                        "Compare what it expects with the replies in the run's episodes folder.",
                        part,
                        f"every episode {seen[0]:g}" if seen else "no score",
                        _CONSTANT_BATCHES,
                    )

    def state_dict(self) -> dict[str, Any]:
        return {key: deepcopy(getattr(self, name)) for key, name in _STORED_NAMES.items()}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        for key, name in _STORED_NAMES.items():
            setattr(self, name, deepcopy(state.get(key, {})))
