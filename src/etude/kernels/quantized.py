"""Quantised weights: a code of 4 or 8 bits for each value, and a scale for each block of values.

Etude writes the formats of bitsandbytes, nf4 and int8. FP8 and MXFP4 differ only in what a code stands for.
"""

import math
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels import plain
from etude.kernels.cpu.library import kernels_for
from etude.kernels.inputs import Codes, upload
from etude.kernels.lazy import LazyWeight

Format: TypeAlias = Literal["nf4", "int8"]

_NF4_BLOCK = 64
BYTES_PER_VALUE = {"nf4": 0.5 + 4 / _NF4_BLOCK, "int8": 1.0}
# The quantiles of a normal distribution that QLoRA chose, as bitsandbytes has them in float32.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_NF4_MIDDLES = torch.tensor(_NF4, device="cpu").unfold(0, 2, 1).mean(1).tolist()
_VALUES_AT_ONCE = 1 << 20
_aten = torch.ops.aten
_scratch = threading.local()


class Quantized(LazyWeight):
    """A matrix, or a stack of matrices, whose values are `codes` in row-major order."""

    codes: Codes
    transposed: bool
    """Whether the last two dimensions are swapped, against the order of the codes."""

    @classmethod
    def of(cls, codes: Codes, shape: Sequence[int], dtype: torch.dtype, *, transposed: bool = False) -> "Quantized":
        """`shape` is that of the codes' order, before any transposition."""
        like = torch.empty(shape, device="meta")
        like = like.mT if transposed else like
        weight = cls.shaped(like.shape, like.stride(), dtype, codes.data.device)
        weight.codes, weight.transposed = codes, transposed
        return weight

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else tuple(self.shape)

    def read(self) -> Tensor:
        return self._shaped_from(dequantize(self.codes, self.numel(), self.dtype))

    def read_for_now(self) -> Tensor:
        """Returns the values, which on a CPU hold only until this thread's next call.

        A new tensor for each product would leave gaps between the activations that are kept, which glibc seldom fills.
        """
        size = self.numel() * self.dtype.itemsize
        if self.device.type != "cpu":
            return self.read()
        if len(getattr(_scratch, "bytes", ())) < size:
            with torch.inference_mode(False):
                _scratch.bytes = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._shaped_from(_dequantize_into(self.codes, _scratch.bytes[:size].view(self.dtype)))

    def _shaped_from(self, flat: Tensor) -> Tensor:
        return flat.view(self.stored_shape).mT if self.transposed else flat.view(self.stored_shape)

    @classmethod
    def without_reading(cls, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        if op in (_aten.cat.default, _aten.stack.default):
            return _joined(op, *args, **kwargs)
        if not isinstance(weight := args[0], Quantized):
            return None
        codes, shape, dtype, transposed = weight.codes, weight.stored_shape, weight.dtype, weight.transposed
        if op is _aten._to_copy.default:
            if device := kwargs.get("device"):
                codes = codes.to(device)
            dtype = kwargs.get("dtype") or dtype
        elif _swaps_last_two(op, len(shape), *args[1:]):
            transposed = not transposed
        elif op is _aten.select.int and len(shape) == 3 and args[1] == 0 and _in_whole_blocks(codes, shape[1:]):
            codes, shape = _matrix_of(codes, shape[0], args[2]), shape[1:]
        elif op not in (_aten.detach.default, _aten.alias.default):
            return None
        return cls.of(codes, shape, dtype, transposed=transposed)


def quantize(weight: Tensor, kind: Format) -> Quantized:
    """Quantises [..., outputs, inputs] weights as bitsandbytes does when it loads a model in bfloat16.

    nf4 has a scale for every 64 values, and int8 one for each row. The codes are the same on any device.
    """
    block, encode = (_NF4_BLOCK, _nf4) if kind == "nf4" else (weight.shape[-1], _int8)
    per_byte, count = 2 if kind == "nf4" else 1, weight.numel()
    data = weight.new_empty(math.ceil(count / block), block // per_byte, dtype=torch.uint8)
    scales, at_once = weight.new_empty(len(data), dtype=torch.float32), max(1, _VALUES_AT_ONCE // block)
    for index, values in enumerate(weight.flatten().split(at_once * block)):
        blocks = functional.pad(values.bfloat16().float(), (0, -len(values) % block)).view(-1, block)
        place = slice(index * at_once, (index + 1) * at_once)
        data[place], scales[place] = encode(blocks, blocks.abs().amax(1).clamp_(min=1e-30))
    table = code_table(_NF4, weight.device) if kind == "nf4" else None
    return Quantized.of(Codes(data.flatten(), scales, table, block), weight.shape, weight.dtype)


def dequantize(codes: Codes, count: int, dtype: torch.dtype) -> Tensor:
    """Returns the first `count` values as [count], by the device's own kernel if there is one."""
    if codes.data.is_cuda:
        from etude.kernels.checked import checked_dequantize  # whose trials need this module

        return checked_dequantize(codes.data.device)(codes, count, dtype)
    return _dequantize_into(codes, codes.scales.new_empty(count, dtype=dtype))


def _dequantize_into(codes: Codes, values: Tensor) -> Tensor:
    """Returns the first `len(values)` values. The C kernel writes them to `values`, and its twin to a new tensor."""
    if (kernels := kernels_for(values)) is None:
        return plain.dequantize(codes, len(values), values.dtype)
    kernels("dequantize", *c_arguments(codes), values, len(values))
    return values


def c_arguments(codes: Codes) -> tuple[Tensor | int, ...]:
    """Returns the fields of `struct codes` in `cpu/codes.h`."""
    return codes.data, codes.scales.float(), 0 if codes.table is None else codes.table, codes.bits, codes.block


@cache
def code_table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return upload(values, device, torch.float32)


def _nf4(blocks: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scaled, codes = blocks * (1 / largest[:, None]), torch.zeros_like(blocks, dtype=torch.uint8)
    for middle in _NF4_MIDDLES:  # on a CPU this is several times faster than torch.bucketize
        codes += (scaled > middle).view(torch.uint8)
    return codes[:, ::2] << 4 | codes[:, 1::2], largest


def _int8(rows: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    return (rows * (127 / largest[:, None])).round_().to(torch.int8).view(torch.uint8), largest * (1 / 127)


def _swaps_last_two(op: Any, count: int, *dims: Any) -> bool:
    """True if the operation, with these arguments, transposes the matrices of a tensor of `count` dimensions."""
    if op is _aten.permute.default:
        return [dim % count for dim in dims[0]] == [*range(count - 2), count - 1, count - 2]
    return op is _aten.t.default or (
        op is _aten.transpose.int and {dim % count for dim in dims} == {count - 2, count - 1}
    )


def _in_whole_blocks(codes: Codes, shape: Sequence[int]) -> bool:
    return math.prod(shape) % math.lcm(codes.block, 8 // codes.bits) == 0


def _matrix_of(codes: Codes, count: int, index: int) -> Codes:
    return codes._replace(data=codes.data.view(count, -1)[index], scales=codes.scales.view(count, -1)[index])


def _joined(op: Any, parts: Sequence[Any], dim: int = 0) -> Quantized | None:
    """Stacks or concatenates weights of one format, as when the experts of a published model are joined."""
    if not all(isinstance(one, Quantized) and not one.transposed for one in parts):
        return None
    first, shape = parts[0].codes, op([torch.empty(one.shape, device="meta") for one in parts], dim).shape
    dim %= len(shape)
    if not all(
        one.codes.block == first.block and one.codes.table is first.table and _in_whole_blocks(first, one.shape[dim:])
        for one in parts
    ):
        return None
    data, scales = (
        torch.cat([one.codes[field].view(math.prod(shape[:dim]), -1) for one in parts], dim=1).flatten()
        for field in range(2)
    )
    return Quantized.of(first._replace(data=data, scales=scales), shape, parts[0].dtype)
