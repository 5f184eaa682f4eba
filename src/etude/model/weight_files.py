"""Opens a model's safetensors files as deferred weights, so that a model can be loaded one weight at a time."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils.hub import cached_file

from etude.model.backend import return_freed_memory
from etude.model.deferred import ALL, Deferred
from etude.model.published import Scheme, is_unused, quantized_entries

_WEIGHTS = "model.safetensors"
_LARGE = 1 << 20
_CPU = torch.device("cpu")


def open_weights(path: str, scheme: Scheme | None) -> dict[str, Tensor] | None:
    """Returns the tensors of a folder or a hub id by name, or None if they are not in safetensors files.

    Matrices are deferred, and smaller tensors are read at once.
    """
    if (files := _files_of(path)) is None:
        return None
    # The pages of a mapped file would count as this process's memory, long after they were quantised.
    opened: list[Any] = [safe_open(file, "pt", backend="pread") for file in files]
    file_of = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - it is no dict

    def read(name: str, rows: slice = ALL) -> Tensor:
        if math.prod(shape_of(name)) >= _LARGE:  # or the weights that were read before would still count
            return_freed_memory()
        # A rank gets no row of a weight with fewer rows than there are ranks, and safetensors reads no such slice.
        in_part = rows != ALL and range(shape_of(name)[0])[rows]
        tensor: Tensor = file_of[name].get_slice(name)[rows] if in_part else file_of[name].get_tensor(name)
        return tensor if in_part or rows == ALL else tensor[rows]

    def shape_of(name: str) -> list[int]:
        return list(file_of[name].get_slice(name).get_shape())

    entries = list(quantized_entries(scheme, file_of, shape_of, read)) if scheme else []
    weights: dict[str, Tensor] = {
        entry.name: Deferred.computed(entry.load, torch.empty(()).expand(*entry.shape), torch.float32)
        for entry in entries
    }
    for name in sorted(file_of.keys() - weights.keys() - {part for entry in entries for part in entry.parts}):
        kind = file_of[name].get_slice(name).get_dtype()
        if scheme and is_unused(name):
            continue
        if kind.startswith("F8"):
            raise ValueError(f"{name} is in FP8, and no scale for it was found")
        like = torch.empty(shape_of(name), dtype=str_to_torch_dtype[kind], device="meta")
        weights[name] = Deferred.of(partial(read, name), like, _CPU) if like.dim() > 1 else read(name)
    return weights


def _files_of(path: str) -> list[str] | None:
    find = partial(cached_file, path, _raise_exceptions_for_missing_entries=False)
    if whole := find(_WEIGHTS):
        return [whole]
    if (index := find(f"{_WEIGHTS}.index.json")) is None:
        return None
    return [
        str(cached_file(path, name))
        for name in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    ]
