"""Sets the learning rate by how far the updates move the policy."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from etude.runs.advice import agreement_gap

_NEWEST_SHARE = 0.3
"""The newest measurement's weight in the running mean."""
_FASTEST_RISE = 1.5
_OUTLIER = 10.0
"""A later measurement counts as at most this many times the expected one, so a stray token only halves the rate."""
_LOWEST, _HIGHEST = 0.01, 4.0
"""The bounds on the rate, as multiples of the one that the run starts with."""
_ABOVE_ROUNDING, _MOST_FOR_ROUNDING = 3.0, 0.02
"""The least KL to aim for is the first of these times the square of the sampler's gap, up to the second."""


def movement(before: Tensor, after: Tensor) -> float:
    """Returns the KL a token between two nearby policies, given their [tokens] log-probs of the first one's samples.

    This is the Hellinger form of the estimate. It agrees with the others for small moves, and is bounded for a token
    that has become unlikely.
    """
    return 2 * ((after - before) / 2).expm1().square().mean().item()


class RateSteering:
    """Finds the rate at which an update's KL is a given share of the policy's entropy.

    The KL grows with the square of the rate, so each step gives one measurement of the factor between the two. Their
    plain mean is ruled by the largest ones, so the rate falls quickly after a large move, and recovers slowly. It also
    falls as the policy grows sure of itself, when a step's gradient comes from a few groups and is mostly noise.

    In bfloat16, any change of the weights rounds the activations anew, and that alone measures as a KL of about the
    square of the sampler's gap. No rate reaches a target below that, so the target is kept above it.
    """

    def __init__(self, start: float, target: float) -> None:
        self._start, self._target = start, target
        self.rate = start
        """The rate before the schedule changes it."""
        self._sensitivity: float | None = None
        """The running mean of an update's KL, over the entropy and the square of the rate."""
        self._rounding: float | None = None
        """The running mean of the square of the sampler's gap, on tokens that the same weights drew."""

    def observe(self, metrics: Mapping[str, float], used: float) -> None:
        """Takes the metrics of a step that was made at the rate `used`."""
        if (gap := agreement_gap(metrics)) is not None:
            self._rounding = _running_mean(self._rounding, gap**2)
        # A much smaller step, as in a warm-up or after a cut, would be lost in bfloat16's rounding.
        if used < self.rate / 2 or not metrics.get("entropy") or not math.isfinite(metrics.get("updates/kl", math.nan)):
            return
        least = min(_MOST_FOR_ROUNDING, _ABOVE_ROUNDING * (self._rounding or 0))
        measured = metrics["updates/kl"] / max(metrics["entropy"], least / self._target) / used**2
        if self._sensitivity is not None:
            measured = min(measured, _OUTLIER * max(self._sensitivity, self._target / self.rate**2))
        self._sensitivity = _running_mean(self._sensitivity, measured)
        wanted = math.sqrt(self._target / self._sensitivity) if self._sensitivity else math.inf
        self.rate = max(_LOWEST * self._start, min(wanted, _FASTEST_RISE * self.rate, _HIGHEST * self._start))

    def state_dict(self) -> dict[str, Any]:
        return {"rate": self.rate, "sensitivity": self._sensitivity, "rounding": self._rounding}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rate, self._sensitivity, self._rounding = state["rate"], state["sensitivity"], state["rounding"]


def _running_mean(before: float | None, newest: float) -> float:
    return newest if before is None else before + _NEWEST_SHARE * (newest - before)
