"""Pure functions of numbers and tensors: advantages, losses and KL estimates. None needs a language model."""

from etude.objectives.advantages import centred, explained_variance, gae, leave_one_out, normalised, whitened
from etude.objectives.losses import clipped_surrogate, ratio, value_loss

__all__ = [
    "centred",
    "clipped_surrogate",
    "explained_variance",
    "gae",
    "leave_one_out",
    "normalised",
    "ratio",
    "value_loss",
    "whitened",
]
