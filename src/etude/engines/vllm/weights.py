"""Writes the policy to a folder that a server can load."""

from operator import attrgetter
from pathlib import Path

import torch

from etude.model.loading import network_class, without_progress_bars
from etude.model.policy import Policy


@torch.no_grad()
def write_merged(policy: Policy, folder: Path) -> None:
    """Writes the merged weights. The policy goes on training, so it is only read."""
    network, dtype = policy.network, policy.backend.dtype
    with torch.device("meta"):
        plain = network_class(network.config).from_config(network.config, dtype=dtype)
    tied = set(plain.all_tied_weights_keys)
    tensors = {name: attrgetter(name)(network) for name in plain.state_dict() if name not in tied}
    state = {name: tensor.to("cpu", dtype if tensor.is_floating_point() else None) for name, tensor in tensors.items()}
    with without_progress_bars():
        plain.save_pretrained(folder, state_dict={name: tensor.contiguous() for name, tensor in state.items()})
