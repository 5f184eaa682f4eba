"""Every weight trains."""

from torch import nn


def attach_full(network: nn.Module) -> None:
    """In float32, since a small step rounds away in bfloat16. Activations keep the run's precision."""
    network.float().requires_grad_(True)
