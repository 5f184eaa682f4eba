"""Reads the quantised formats that models are published in: bitsandbytes, FP8 and MXFP4.

A file holds each such weight as several tensors. They become one `Quantized` weight, with the same codes.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from etude.errors import UserError
from etude.kernels.inputs import Codes
from etude.kernels.quantized import BYTES_PER_VALUE, Quantized, code_table

Read: TypeAlias = Callable[[str], Tensor]
ShapeOf: TypeAlias = Callable[[str], Sequence[int]]

_CPU = torch.device("cpu")
_FP4 = tuple(sign * size for sign in (1.0, -1.0) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_FP8 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0).tolist())
_BNB_STATE = ".quant_state.bitsandbytes__"
_BNB_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", f"{_BNB_STATE}nf4", f"{_BNB_STATE}fp4")
# Etude keeps activations in 16 or 32 bits, so it has no use for their scales.
_UNUSED = ("weight_format", "activation_scale", "input_scale", "input_scale_ub", "k_scale", "v_scale")


class Scheme(NamedTuple):
    """How a published model is quantised."""

    name: str
    bytes_per_value: float
    block: Sequence[int] | None = None
    """The rows and columns that share a scale, in FP8 by blocks."""


class Entry(NamedTuple):
    """One quantised weight in a model's files."""

    name: str
    shape: Sequence[int]
    parts: Sequence[str]
    """The names of the tensors that it is made of."""
    load: Callable[[], Quantized]


def scheme_of(architecture: Any, path: str) -> Scheme | None:
    """Returns how the model is quantised, if it is. Raises `UserError` for a format that Etude cannot read."""
    configs = (getattr(one, "quantization_config", None) for one in (architecture, architecture.get_text_config()))
    if not (settings := next(filter(None, configs), None)):
        return None
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        if settings.get("load_in_8bit"):
            return Scheme("int8", BYTES_PER_VALUE["int8"])
        return Scheme(settings.get("bnb_4bit_quant_type", "fp4"), BYTES_PER_VALUE["nf4"])
    if method == "mxfp4":
        return Scheme("MXFP4", 0.5 + 2 / 32)
    if method in ("fp8", "fbgemm_fp8"):
        block = settings.get("weight_block_size")
        return Scheme("FP8", 1 + 4 / block[1] if block else 1.0, block)
    if method == "compressed-tensors" and (method := settings.get("format", method)) == "float-quantized":
        groups = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        if all(group.get("num_bits") == 8 for group in groups):
            return Scheme("FP8", 1.0, next((group.get("block_structure") for group in groups), None))
    raise UserError(
        f"model.path: {path} is quantised as {method}, which Etude cannot train. Name the 16-bit model that it was "
        "made from, with model.quantize=nf4. Folders in bitsandbytes, FP8 or MXFP4 work too."
    )


def quantized_entries(scheme: Scheme, names: Collection[str], shape_of: ShapeOf, read: Read) -> Iterator[Entry]:
    """Finds the quantised weights among the tensors of a model's files."""
    for name in names:
        if _BNB_STATE in name:
            yield _bnb_4bit(name.partition(_BNB_STATE)[0], json.loads(bytes(read(name).tolist())), read)
        elif name.endswith(".SCB"):
            yield _bnb_8bit(name, shape_of, read)
        elif scheme.name == "MXFP4" and name.endswith("_blocks"):
            yield _mxfp4(name, shape_of, read)
        elif scheme.name == "FP8" and name != (weight := name.removesuffix("_inv").removesuffix("_scale")) in names:
            yield _fp8(weight, name, scheme.block, shape_of, read)


def is_unused(name: str) -> bool:
    return name.rpartition(".")[2] in _UNUSED


def _bnb_4bit(name: str, state: dict[str, Any], read: Read) -> Entry:
    def load() -> Quantized:
        scales = read(f"{name}.absmax")
        if "nested_blocksize" in state:  # the scales are quantised in their turn
            factors = read(f"{name}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = read(f"{name}.nested_quant_map")[scales.long()] * factors + state["nested_offset"]
        table = code_table(tuple(read(f"{name}.quant_map").tolist()), _CPU)
        codes = Codes(read(name).view(torch.uint8).flatten(), scales.float(), table, state["blocksize"])
        return Quantized.of(codes, state["shape"], torch.float32)

    return Entry(name, state["shape"], [name + part for part in _BNB_PARTS], load)


def _bnb_8bit(largest: str, shape_of: ShapeOf, read: Read) -> Entry:
    shape = shape_of(name := f"{largest.removesuffix('SCB')}weight")

    def load() -> Quantized:
        codes = Codes(read(name).view(torch.uint8).flatten(), read(largest).float() * (1 / 127), None, shape[1])
        return Quantized.of(codes, shape, torch.float32)

    return Entry(name, shape, [largest], load)


def _mxfp4(blocks: str, shape_of: ShapeOf, read: Read) -> Entry:
    """A stack of experts is stored as [experts, outputs, blocks, bytes], and used as [experts, inputs, outputs]."""
    name, (experts, outputs, count, size) = blocks.removesuffix("_blocks"), shape_of(blocks)

    def load() -> Quantized:
        data, exponents = read(blocks).flatten(), read(f"{name}_scales").flatten()
        data = (data << 4).bitwise_or_(data >> 4)  # here, a byte's first code is its lower half
        codes = Codes(data, (exponents.float() - 127).exp2().bfloat16(), code_table(_FP4, _CPU), 2 * size)
        return Quantized.of(codes, (experts, outputs, 2 * size * count), torch.float32, transposed=True)

    return Entry(name, (experts, 2 * size * count, outputs), [blocks, f"{name}_scales"], load)


def _fp8(name: str, scale: str, block: Sequence[int] | None, shape_of: ShapeOf, read: Read) -> Entry:
    """There is a scale for each matrix, for each row, or for each `block`. It is repeated for every row."""
    shape = shape_of(name)

    def load() -> Quantized:
        data, scales = read(name), read(scale)
        if data.dtype != torch.float8_e4m3fn:
            raise UserError(f"model.path: {name} is in {data.dtype}, and the only FP8 that Etude reads is e4m3.")
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales if scales.dim() == len(shape) else scales.view(*shape[:-2], -1, 1)
        sizes = [size // count for size, count in zip(shape[-2:], scales.shape[-2:], strict=True)]
        if block and scales.shape[-2:] == (math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])):
            sizes = list(block)
        (tall, wide), width = sizes, math.gcd(sizes[1], shape[-1])
        scales = scales.repeat_interleave(tall, -2).repeat_interleave(wide // width, -1)
        scales = scales[..., : shape[-2], : shape[-1] // width].flatten()
        codes = Codes(data.view(torch.uint8).flatten(), scales, code_table(_FP8, _CPU), width)
        return Quantized.of(codes, shape, torch.float32)

    return Entry(name, shape, [scale], load)
