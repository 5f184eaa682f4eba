"""Makes the paths in a config absolute, so that a saved run resumes from any folder."""

import json
import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.config.built_in import BUILT_IN
from etude.config.data import CHAT_TEMPLATE_MODES
from etude.config.generator import in_full
from etude.errors import UserError
from etude.system.file_patterns import matches_a_path

STARTING_RUN = "starting-run"
"""A run keeps its copy of the run that it started from in a subfolder of this name."""
LAUNCH_CONFIG = "launch.yaml"
"""The web page writes the config of a run that it starts to a file of this name, in the run's folder."""

_WITH_SPLIT = r"(.*)(@[^@/\\]+)"
_WITH_NAME = r"(.*\.py)(:[\w.]+|)"
_SCRIPT = r"(.*\.(?:py|[mc]?js|ts|sh))()"
_PATH_KEYS = [
    ("model", "path"),
    ("model", "adapter"),
    ("data", "train_files"),
    ("data", "val_files"),
    ("data", "image_dir"),
    ("data", "format_prompt"),
    ("data", "chat_template"),
]


def anchor_paths(tree: dict[str, Any], folders: list[Path]) -> None:
    """Makes each relative path absolute by searching `folders` in order. A path that is found nowhere may be a hub id,
    and is left as it is.
    """
    for section, key in _PATH_KEYS:
        if isinstance(tree.get(section), dict) and key in tree[section]:
            names = CHAT_TEMPLATE_MODES if key == "chat_template" else ()
            tree[section][key] = _anchor(tree[section][key], folders, _WITH_SPLIT, whole=True, names=names)
    if isinstance(model := tree.get("model"), dict) and not model.get("adapter"):
        _split_off_adapter(model, folders)
    if "reward" in tree:
        tree["reward"] = _anchor(tree["reward"], folders, _WITH_NAME, whole=True, names=BUILT_IN)
    if isinstance(algorithm := tree.get("algorithm"), dict):
        for key in algorithm.keys() & {"advantage", "loss"}:
            algorithm[key] = _anchor(algorithm[key], folders, _WITH_NAME, whole=False)
        if "teacher" in algorithm:
            algorithm["teacher"] = _anchor(algorithm["teacher"], folders, _WITH_SPLIT, whole=True)
    if isinstance(rollout := tree.get("rollout"), dict):
        for key in rollout.keys() & {"tools", "env", "agent"}:
            rollout[key] = _anchor(rollout[key], folders, _WITH_NAME, whole=False)
        if isinstance(env := rollout.get("env"), dict) and isinstance(given := env.get("kwargs"), dict):
            env["kwargs"] = {
                name: _anchor(value, folders, _WITH_NAME, whole=False) if name in ("describe", "parse") else value
                for name, value in given.items()
            }
    if isinstance(data := tree.get("data"), dict) and data.get("generator"):
        with suppress(ValueError):  # validation reports this error later
            data["generator"] = _anchor(in_full(data["generator"]), folders, _WITH_NAME, whole=False)
    if isinstance(tree.get("run"), dict) and isinstance(folder := tree["run"].get("dir"), str) and folder:
        tree["run"]["dir"] = _absolute(Path(folder).expanduser())


def _split_off_adapter(model: dict[str, Any], folders: list[Path]) -> None:
    """If `model.path` is an adapter's folder, moves it to `model.adapter` and sets the path to its base model."""
    file = Path(str(model.get("path"))) / "adapter_config.json"
    if not os.path.isfile(file) or file.with_name("config.json").exists():  # noqa: PTH113 - takes long names
        return
    try:
        base = json.loads(file.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, LookupError, TypeError):
        base = None
    if not base:
        raise UserError(f"{file} names no base model. Set model.path to it, and model.adapter to {file.parent}.")
    model.update(path=_anchor(base, folders, _WITH_SPLIT, whole=True), adapter=model["path"])


def _anchor(value: Any, folders: list[Path], pattern: str, *, whole: bool, names: Container[str] = ()) -> Any:
    """Returns `value` with its paths made absolute. `pattern` splits a path from its suffix. With `whole`, text without
    a suffix is a path too, unless it is in `names`.
    """
    if isinstance(value, list):
        return [_anchor(item, folders, pattern, whole=whole, names=names) for item in value]
    if isinstance(value, dict) and isinstance(server := value.get("mcp"), dict) and "command" in server:
        return value | {"mcp": server | {"command": _anchor(server["command"], folders, _SCRIPT, whole=False)}}
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _anchor(value["path"], folders, pattern, whole=whole, names=names)}
    if not isinstance(value, str) or not value or value in names:
        return value
    readings = [(value, "")] if whole else []
    if match := re.fullmatch(pattern, value):
        readings.append((match[1], match[2]))
    for folder in folders:
        for name, suffix in readings:
            path = folder / os.path.expanduser(name)  # noqa: PTH111 - this one leaves an unknown ~user as it is
            if matches_a_path(str(path)):
                return _absolute(path) + suffix
    return value


def _absolute(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 - resolving links would lose a file's name and extension
