"""The public base for networks, and the copies and moving averages that targets, references and critics share."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from etude.distributed.shards import split_like


class Model(nn.Module):
    """Any torch network that acts, estimates values, or both. `copy.deepcopy(model)` is an independent target."""

    def policy(self, *args: Any, **kwargs: Any) -> Any:
        """Returns what defines the action distribution, such as logits."""
        raise NotImplementedError(f"{type(self).__name__} has no policy")

    def value(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the value estimates."""
        raise NotImplementedError(f"{type(self).__name__} has no value")

    @property
    def parameter_names(self) -> list[str]:
        """The names of the parameters. A tied parameter is named once."""
        return [name for name, _ in self.named_parameters()]

    def sync_params_to(self, target: "Model", decay: float = 0.0) -> None:
        """Sets target = decay x target + (1 - decay) x self, buffers included. 0 copies, and 1 changes nothing."""
        if target is self:
            raise ValueError("A model cannot sync to itself. Make a target with copy.deepcopy.")
        if type(target) is not type(self):
            raise TypeError(f"Cannot sync a {type(self).__name__} to a {type(target).__name__}.")
        sources, targets = _tensors(self), _tensors(target)
        _check_pairs(sources, targets, decay)
        # In bfloat16 a small move rounds away, so a narrow target follows an average that is kept in float32.
        kept: dict[str, Tensor] = target.__dict__.setdefault("_float32_averages", {})
        with torch.no_grad():
            narrow = {name: t for name, t in targets.items() if t.is_floating_point() and t.element_size() < 4}
            for name, tensor in narrow.items():
                average = kept.get(name, tensor).to(tensor.device, torch.float32)
                kept[name] = average.where(average.to(tensor.dtype) == tensor, tensor)  # unless set from outside
            move_towards(targets | {name: kept[name] for name in narrow}, sources, decay)
            for name, tensor in narrow.items():
                tensor.copy_(kept[name])


@torch.no_grad()
def move_towards(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor], decay: float) -> None:
    if decay == 1:
        return
    for name, target in targets.items():
        source = split_like(sources[name], target)
        if decay == 0 or not target.is_floating_point():
            target.copy_(source)  # unlike a product with 0, this overwrites NaN
        else:
            target.lerp_(source.to(target.device, target.dtype), 1 - decay)


def sharing_weights(network: Any) -> Any:
    """Returns another network over the same frozen weights, with its own copy of any that train."""
    frozen = [weight for weight in network.parameters() if not weight.requires_grad]
    shared = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in frozen}
    return copy.deepcopy(network, shared)


def _tensors(model: Model) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _check_pairs(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor], decay: float) -> None:
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, not {decay}.")
    if unpaired := sorted(sources.keys() ^ targets.keys()):
        raise ValueError(f"Only one of the two models has {', '.join(unpaired[:5])}.")
    for name, source in sources.items():
        if source.shape != targets[name].shape:
            raise ValueError(f"{name} is {list(source.shape)}, but {list(targets[name].shape)} in the target.")
