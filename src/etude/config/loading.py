"""Loads a Config from a YAML file, a recipe, a run folder or a dictionary, and applies `key=value` overrides."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from etude.config.moves import Move
from etude.config.paths import LAUNCH_CONFIG, STARTING_RUN, anchor_paths
from etude.config.schema import explain, locate
from etude.config.section import Section
from etude.config.tree import Config, default_reward
from etude.config.yaml_text import parse_value, parse_yaml
from etude.errors import UserError, did_you_mean
from etude.system.text import read_text

log = logging.getLogger("etude")

ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str]
_Change: TypeAlias = tuple[list[str], Any]

_LISTS = {("reward",), ("data", "train_files"), ("data", "val_files")}
_parse_once = lru_cache(maxsize=16)(parse_yaml)
"""A run's config is read each time that the run is opened. What this returns is shared, and must be copied."""


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def load_config(
    source: ConfigSource | None = None, overrides: Sequence[str] = (), *, needs_tasks: bool = True
) -> Config:
    folders, is_run = [Path.cwd()], False
    if isinstance(source, str | os.PathLike):
        file, tree = _read(Path(source).expanduser())
        folders.append(file.parent.absolute())
        is_run = (file.parent / "status.json").exists()
    else:
        tree = as_tree(source or {})
        if isinstance(source, Config) and "tuner" not in source.model_fields_set:
            del tree["tuner"]  # model.path may turn out to be an adapter, which has another default
    if is_run and any(re.match(r"tuner[.=]", text) for text in overrides):
        forget_tuners_defaults(tree)
    anchor_paths(overridden(tree, overrides), folders)
    config = validate(tree)
    if is_run and config.run.dir and any(text.startswith("run.dir=") for text in overrides):
        _warn_if_weights_are_not_taken(config, folders[-1])
    if needs_tasks and not config.has_tasks:
        raise UserError("Config: there are no tasks. Set data.train_files, data.generator or rollout.env.")
    return config


def overridden(tree: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Applies `key=value` overrides to `tree` in place, and returns it."""
    changes = map(_parse_override, overrides)
    _apply(tree, sorted(changes, key=lambda change: change[0][0] == "reward"))  # the reward's default needs rollout.env
    return tree


def parse_tree(text: str, source: str) -> dict[str, Any]:
    tree = _parse_once(text, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source} must hold sections such as `model:` and `data:`, not a list or plain text.")
    return dict(as_tree(tree))  # YAML aliases share objects, and an override must change only one place


def validate(tree: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate({key: value for key, value in tree.items() if value is not None})
    except ValidationError as error:
        raise explain(error) from None


def replace(config: Config, changes: Mapping[str, Any]) -> Config:
    """Returns a validated copy of `config` with some dotted keys changed."""
    tree = as_tree(config)
    for key, value in changes.items():
        _put(tree, key.split("."), as_tree(value))  # a copy, which a later key may change
    return validate(tree)


def as_tree(value: Any) -> Any:
    """Returns a copy made of plain dictionaries and lists. Callables are not copied."""
    if isinstance(value, Section | Mapping):
        return {key: as_tree(inner) for key, inner in dict(value).items()}
    if isinstance(value, list | tuple):
        return [as_tree(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read(path: Path) -> tuple[Path, dict[str, Any]]:
    is_run = (path / "config.yaml").is_file()
    if is_run:
        file = path / "config.yaml"
    elif path.is_file():
        file, is_run = path, path.name in ("config.yaml", LAUNCH_CONFIG) and path.with_name("status.json").exists()
    elif str(path) in recipes():
        file = recipes()[str(path)]
    elif path.is_dir():
        raise UserError(f"{path} is not a run folder: it has no config.yaml. For a model, write model.path={path}.")
    elif path.suffix or len(path.parts) > 1:
        raise UserError(f"There is no config file or run folder at {path}.")
    else:
        raise UserError(f"{path} is not a file, a run folder or a recipe. {did_you_mean(str(path), recipes())}")
    tree = parse_tree(read_text(file), str(file))
    return file, where_it_lies(tree, file.parent) if is_run else tree


def where_it_lies(saved: dict[str, Any], run: Path) -> dict[str, Any]:
    """Returns a run's saved config with its paths updated, in case the run or its whole project has moved."""
    tree = as_tree(saved)
    if isinstance(tree.get("run"), dict) and isinstance(old := tree["run"].get("dir"), str):
        place = run.absolute()
        while place.name == STARTING_RUN:
            place = place.parent
        if run.name == STARTING_RUN:  # runs that start from each other are usually in the same folder
            place = place.parent / Path(old).name
        tree = Move.of_run(old, place).followed(tree)
        if (run / STARTING_RUN).exists() and isinstance(tree.get("model"), dict):
            tree["model"]["path"] = saved["model"].get("path")  # only a label: the run's own copy is loaded
    _put(tree, ["run", "dir"], str(run))
    return dict(tree)


def forget_tuners_defaults(tree: dict[str, Any]) -> None:
    """Removes the old tuner's default settings from a saved config, such as its learning rate and rank, so that a new
    tuner gets its own.
    """
    saved = validate(tree)
    _forget_defaults(tree, "tuner", saved.tuner.kind)
    if saved.optim.lr == saved.tuner.default_lr:
        tree["optim"]["lr"] = None


def _warn_if_weights_are_not_taken(config: Config, run: Path) -> None:
    folder, model = (Path(path).resolve() for path in (config.run.dir or "", config.model.path))
    if run.resolve() not in (folder, model) and not (folder / "checkpoints").exists():
        log.warning(f"Only the settings of {run} are used, not its weights. To start from them, add model.path={run}")


def _forget_defaults(tree: dict[str, Any], key: str, default_kind: str) -> None:
    if isinstance(section := tree.get(key), dict):
        for variant in locate([key, str(section.get("kind", default_kind))])[1][:1]:
            defaults = {name: as_tree(field.default) for name, field in variant.model_fields.items() if name != "kind"}
            tree[key] = {k: v for k, v in section.items() if k not in defaults or v != defaults[k]}


def _parse_override(text: str) -> _Change:
    key, equals, value = text.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"Cannot read {text!r}. A setting is written key=value with no spaces, as in run.steps=20.")
    return key.split("."), parse_value(value, key)


def _apply(tree: dict[str, Any], changes: list[_Change]) -> None:
    done: list[_Change] = []
    for keys, value in changes:
        _override(tree, keys, as_tree(value))
        _apply(tree, again := _overrides_to_reapply(done, keys, value))
        done = [*(change for change in done if change not in again), (keys, value), *again]


def _overrides_to_reapply(earlier: list[_Change], keys: list[str], value: Any) -> list[_Change]:
    """Returns the earlier overrides that must be applied again after this one. Choosing a kind drops the old kind's
    settings, but must not drop those just typed for the new kind.
    """
    if not isinstance(value, str):
        return []
    section = keys[:-1] if keys[-1] == "kind" else keys
    # An override that the new kind does not have is dropped by `tuner=full`, but kept and refused by `tuner.kind=full`.
    variants = locate(section if keys[-1] == "kind" else [*section, value])[1]
    names = {name for variant in variants for name in variant.model_fields} - {"kind", "path"}
    chosen = [override for place, override in earlier if place in (section, [*section, "kind"], [*section, "path"])]
    if keys[-1] != "kind" and chosen and chosen[-1] != value:  # the overrides were meant for the earlier kind
        return []
    kept: list[_Change] = []
    for change in earlier:
        if change[0] == section[: len(change[0])]:
            kept.clear()
        elif change[0][: len(section)] == section and change[0][len(section)] in names:
            kept.append(change)
    return kept


def _override(tree: dict[str, Any], keys: list[str], value: Any) -> None:
    if keys == ["algorithm", "kind"]:
        # A saved config spells out its defaults, and a key such as `beta` means something else to another algorithm.
        _forget_defaults(tree, "algorithm", "grpo")
    section = _put(tree, keys, value)
    if keys == ["run", "steps"]:
        section.pop("epochs", None)
    if keys[-1] == "kind" and len(variants := locate([*keys[:-1], str(value)])[1]) == 1:
        every_kind = {name for variant in locate(keys[:-1])[1] for name in variant.model_fields}
        for name in every_kind - set(variants[0].model_fields):
            section.pop(name, None)


def _put(tree: dict[str, Any], keys: list[str], value: Any) -> Any:
    """Sets the value at `keys`, expanding short forms such as `reward: math`, and returns its container."""
    holder: Any = tree
    for depth, key in enumerate(keys):
        place: Any = key
        if isinstance(holder, list):
            if not key.isdecimal() or int(key) >= len(holder):
                parent = ".".join(keys[:depth])
                raise UserError(f"{parent} is a list of {len(holder)}. Pick an entry from 0 on, as in {parent}.0.")
            place = int(key)
        if depth == len(keys) - 1:
            holder[place] = value
            break
        inner = holder[place] if isinstance(holder, list) else holder.get(key)
        if inner in (None, []) and keys[: depth + 1] == ["reward"]:
            inner = default_reward(tree)
        if tuple(keys[: depth + 1]) in _LISTS and inner is not None:
            entries = inner if isinstance(inner, list) else [inner]
            inner = entries[0] if len(entries) == 1 and not keys[depth + 1].isdecimal() else entries
        if not isinstance(inner, dict | list):
            in_list = any(tuple(keys[: len(known)]) == known for known in _LISTS)
            inner = {} if inner is None else {"path" if in_list or key in ("env", "teacher") else "kind": inner}
        holder[place] = inner
        holder = inner
    return holder
