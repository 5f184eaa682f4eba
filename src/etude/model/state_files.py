"""Saves a tree of JSON values and tensors as NAME.json and NAME.safetensors. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from etude.distributed.shards import is_sharded

_TENSOR = "$tensor"


def write_state(folder: Path, name: str, state: dict[str, Any], shards: Path | None = None) -> None:
    """Writes one part of a checkpoint. In a sharded run, `shards` is the folder that `write_shards` has filled."""
    tree, tensors = _apart(state)
    (folder / f"{name}.json").write_text(json.dumps(tree), encoding="utf-8")
    whole = {key: tensor.cpu().contiguous() for key, tensor in tensors.items() if not is_sharded(tensor)}
    if shards and len(whole) < len(tensors):
        (joined,) = (shards / name).glob("*.safetensors")
        joined.rename(folder / f"{name}.safetensors")
        name += ".more"  # apart, since torch's joining turns a tensor without dimensions into 0
    if whole:
        try:
            save_file(whole, folder / f"{name}.safetensors")
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error


def write_shards(shards: Path, name: str, state: dict[str, Any]) -> None:
    """Writes the sharded tensors of one part of a checkpoint. Every rank must call this."""
    from etude.distributed.fsdp import save_sharded

    if tensors := {key: tensor for key, tensor in _apart(state)[1].items() if is_sharded(tensor)}:
        save_sharded(tensors, shards / name)


def _apart(state: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}

    def without_tensors(value: Any, place: list[str]) -> Any:
        if isinstance(value, Tensor):
            tensors["/".join(place)] = value.detach()
            return {_TENSOR: "/".join(place)}
        if isinstance(value, dict):
            return {key: without_tensors(inner, [*place, key]) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [without_tensors(inner, [*place, str(index)]) for index, inner in enumerate(value)]
        return value

    return without_tensors(state, []), tensors


def read_tensors(folder: Path, name: str) -> dict[str, Tensor]:
    return {key: tensor for file in folder.glob(f"{name}.*safetensors") for key, tensor in load_file(file).items()}


def read_state(folder: Path, name: str) -> dict[str, Any]:
    tensors = read_tensors(folder, name)
    state: dict[str, Any] = json.loads(
        (folder / f"{name}.json").read_text(encoding="utf-8"),
        object_hook=lambda node: tensors[node[_TENSOR]] if node.keys() == {_TENSOR} else node,
    )
    return state
