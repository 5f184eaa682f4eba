"""Every weight trains."""

from torch import nn

from etude.tuners.base import Tuner


class Full(Tuner):
    def attach(self) -> None:
        train_fully(self.network)


def train_fully(module: nn.Module) -> None:
    """In float32, since a small step rounds away in bfloat16. Activations keep the run's precision."""
    for parameter in module.parameters():
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
