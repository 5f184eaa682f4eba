"""A tree of JSON values and tensors as NAME.json and NAME.safetensors. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

_TENSOR = "$tensor"


def write_state(folder: Path, name: str, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def without_tensors(value: Any, place: list[str]) -> Any:
        if isinstance(value, Tensor):
            tensors["/".join(place)] = value.detach().cpu().contiguous()
            return {_TENSOR: "/".join(place)}
        if isinstance(value, dict):
            return {key: without_tensors(inner, [*place, key]) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [without_tensors(inner, [*place, str(index)]) for index, inner in enumerate(value)]
        return value

    (folder / f"{name}.json").write_text(json.dumps(without_tensors(state, [])), encoding="utf-8")
    if tensors:
        try:
            save_file(tensors, folder / f"{name}.safetensors")
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error


def read_state(folder: Path, name: str) -> dict[str, Any]:
    file = folder / f"{name}.safetensors"
    tensors = load_file(file) if file.exists() else {}
    state: dict[str, Any] = json.loads(
        (folder / f"{name}.json").read_text(encoding="utf-8"),
        object_hook=lambda node: tensors[node[_TENSOR]] if node.keys() == {_TENSOR} else node,
    )
    return state
