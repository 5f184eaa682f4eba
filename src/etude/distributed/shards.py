"""Weights that may be split among the ranks. These do nothing to weights that are whole."""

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
        """With that block's weights whole, or the network's own, in this pass and again in its backward pass."""
        return work(*inputs)

    def gather(self) -> None:
        """Makes every weight whole until `release`. All ranks must call it."""

    def release(self) -> None:
        """Leaves each rank with only its shard."""


def is_sharded(tensor: Any) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")  # slow to import, and there are none unless it has been
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part, in the same memory."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def split_like(values: Tensor, model: Any) -> Tensor:
    """Every rank has all the values, so nothing is sent."""
    if not is_sharded(model) or is_sharded(values) or values.shape != model.shape:
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, model.device_mesh, model.placements, src_data_rank=None)


def total_norm(tensors: Iterable[Tensor], ranks: Ranks) -> Tensor:
    tensors = list(tensors)
    whole: Tensor = torch.nn.utils.get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)])
    if not (parts := [local(tensor) for tensor in tensors if is_sharded(tensor)]):
        return whole
    square = torch.nn.utils.get_total_norm(parts).square()
    ranks.sum([square])
    return (square + whole.square()).sqrt()
