"""Weights that are made each time they are read: from a file, or by merging an adapter into a quantised weight."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from etude.kernels.lazy import LazyWeight, dense

Make: TypeAlias = Callable[[slice], Tensor]
"""Returns a slice of a weight's first dimension. The whole of it may be quantised."""

ALL = slice(None)
_aten = torch.ops.aten
_COPYING = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)
# transformers joins, splits and transposes the tensors of a model's files with these.
_REARRANGING = (
    *(_aten.cat, _aten.stack, _aten.t, _aten.transpose, _aten.permute),
    *(_aten.split, _aten.split_with_sizes, _aten.slice, _aten.select, _aten.unbind),
)


class Deferred(LazyWeight):
    _make: Make

    @classmethod
    def of(cls, make: Make, like: Tensor, device: torch.device) -> "Deferred":
        """`like` is a tensor on the meta device, with the shape, the strides and the dtype that the weight has."""
        weight = cls.shaped(like.shape, like.stride(), like.dtype, device)
        weight._make = partial(_converted, make, device, like.dtype)
        return weight

    @classmethod
    def computed(cls, compute: Callable[[], Tensor], like: Tensor, dtype: torch.dtype) -> "Deferred":
        """Returns a weight that is `compute()` in `dtype`, with the shape and the device of `like`."""
        return cls.of(partial(_sliced, compute), torch.empty(like.shape, dtype=dtype, device="meta"), like.device)

    def stored(self) -> Tensor:
        """Returns the weight, still quantised if it was published so."""
        return self._make(ALL)

    def reader(self) -> Make:
        """Returns a function that reads some of the weight's rows, and that outlives the weight."""
        return self._make

    def read(self) -> Tensor:
        values = dense(self.stored())
        if values.stride() == self.stride():
            return values
        return values.new_empty_strided(self.shape, self.stride()).copy_(values)

    @classmethod
    def without_reading(cls, op: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [one for one in tree_leaves(args) if isinstance(one, Tensor)]
        if op.overloadpacket not in (*_COPYING, *_REARRANGING) or not all(type(one) is cls for one in tensors):
            return None
        device = kwargs.pop("device", None) or tensors[0].device
        with torch.inference_mode(False):
            like = op(*tree_map_only(Deferred, _on_meta, args), **kwargs)
        if op.overloadpacket in _COPYING:
            return cls.of(args[0]._make, like, device)
        # The functions are kept, not the weights, since a parameter can be given other values.
        makers = tree_map_only(Deferred, lambda one: _Maker(one._make), args)

        def compute(index: int | None = None) -> Tensor:
            result: Tensor = op(*tree_map_only(_Maker, lambda maker: maker(ALL), makers), **kwargs)
            return result if index is None else result[index]

        if isinstance(like, Tensor):
            return cls.of(partial(_sliced, compute), like, device)
        return [cls.of(partial(_sliced, partial(compute, index)), one, device) for index, one in enumerate(like)]


class _Maker(partial[Tensor]):
    """Marks a weight's place among an operation's arguments."""


def _on_meta(weight: Tensor) -> Tensor:
    return torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")


@torch.no_grad()
def _sliced(compute: Callable[[], Tensor], rows: slice) -> Tensor:
    return compute() if rows == ALL else dense(compute())[rows].clone()


def _converted(make: Make, device: torch.device, dtype: torch.dtype, rows: slice) -> Tensor:
    return make(rows).to(device, dtype)
