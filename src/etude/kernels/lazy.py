"""Weights that are not held as plain numbers, and that any torch operation can read all the same.

Such a weight has the shape, dtype and device of the tensor that it stands for. So a layer stays an `nn.Linear`, and
transformers, PEFT and the tuners need not know. An operation gets a plain copy, which lives only while it runs.
Autograd saves the weight itself, and so the backward pass reads it again.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SET = torch.ops.aten.set_.source_Tensor


class LazyWeight(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped(cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        with torch.inference_mode(False):  # torch cannot make an inference tensor a view of an ordinary one
            weight: Self = Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=device)
        return weight

    def read(self) -> Tensor:
        """Returns the values as a plain tensor."""
        raise NotImplementedError

    @classmethod
    def without_reading(cls, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of an operation as lazy weights, or None if it needs the values."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key(_COMPOSITE):  # in inference mode, nothing has taken it apart yet
            with torch._C.DisableTorchFunction():
                return op.decompose(*args, **kwargs)
        if (lazy := cls.without_reading(op, *args, **kwargs)) is not None:
            return lazy
        if op is _SET and args[0] is args[1]:  # torch's parametrizations do this, as in PEFT's LoRA on experts
            return args[0]
        for given, spec in zip(args, op._schema.arguments, strict=False):
            if spec.is_write and any(isinstance(one, LazyWeight) for one in tree_leaves(given)):
                raise TypeError(f"{op} would write to a {cls.__name__} weight, which can only be read.")
        if op.is_view:
            with torch.inference_mode(False):
                return op(dense(args[0]), *args[1:], **kwargs)
        args, kwargs = tree_map_only(LazyWeight, dense, (args, kwargs))
        return op(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        """Shares the values, since they cannot be written to."""
        return nn.Parameter(self, self.requires_grad) if isinstance(self, nn.Parameter) else self.detach()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


def dense(tensor: Tensor) -> Tensor:
    """Returns a plain tensor: this one, or the values of a lazy weight."""
    return tensor.read() if isinstance(tensor, LazyWeight) else tensor


def assign(parameter: Tensor, values: Tensor) -> None:
    """Gives a parameter new values, which may be of another kind or on another device. Tied weights stay tied."""
    if isinstance(parameter, LazyWeight) or isinstance(values, LazyWeight):
        torch.utils.swap_tensors(parameter, nn.Parameter(values.detach(), parameter.requires_grad))
    else:
        parameter.data = values
