"""Helpers for weights that may be sharded across ranks. They do nothing to unsharded weights."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from etude.distributed.ranks import Ranks

T = TypeVar("T")


class Shards:
    split = False

    def run(self, module: nn.Module, work: Callable[..., T], *inputs: Tensor) -> T:
        """Calls `work(*inputs)` with the weights of `module` gathered, in the forward and the backward pass.

        `module` is a decoder layer, or the network for the weights outside the layers.
        """
        return work(*inputs)

    def most(self, count: int) -> int:
        """Returns the largest of the ranks' counts. All ranks must call it."""
        return count

    def gather(self) -> None:
        """All-gathers every weight, until `release` is called. All ranks must call it."""

    def release(self) -> None:
        """Frees the gathered weights, leaving each rank with only its shard."""


def is_sharded(tensor: Any) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists until it is
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def local(tensor: Any) -> Tensor:
    """Returns this rank's shard of the tensor, without copying. An unsharded tensor is returned as it is."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def split_like(values: Tensor, model: Any) -> Tensor:
    """Shards `values` by rows, as the tensor `model` is. Every rank has all the values, so nothing is sent."""
    if not is_sharded(model) or is_sharded(values) or values.shape[:1] != model.shape[:1]:
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, model.device_mesh, model.placements, src_data_rank=None)


def first_row(tensor: Any) -> int:
    """Returns the index, in the whole tensor, of the first row that this rank holds."""
    if not is_sharded(tensor):
        return 0
    return int(tensor.device_mesh.get_local_rank() * -(-len(tensor) // tensor.device_mesh.size()))


def total_norm(tensors: Iterable[Tensor], ranks: Ranks) -> Tensor:
    """Returns the L2 norm of all the tensors together, including the other ranks' shards."""
    tensors = list(tensors)
    whole: Tensor = torch.nn.utils.get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)])
    if not (parts := [local(tensor) for tensor in tensors if is_sharded(tensor)]):
        return whole
    square = torch.nn.utils.get_total_norm(parts).square()
    ranks.sum([square])
    return (square + whole.square()).sqrt()
