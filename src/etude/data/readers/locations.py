"""Finds what an entry of `train_files` or `val_files` names: a file, a split of a folder, or a hub data set."""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from etude.config.data import CHAT_TEMPLATE_MODES, DataConfig
from etude.errors import UserError, did_you_mean
from etude.system.text import read_text

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
_SUFFIXES = JSON_SUFFIXES + CSV_SUFFIXES + ARROW_SUFFIXES
_OTHER_FILE_SUFFIXES = (".txt", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".pkl", ".yaml")
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_VALIDATION_SPLITS = ("validation", "val", "valid", "dev", "eval", "test")
_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<subset>[\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class LocalData:
    path: Path
    files: tuple[Path, ...]
    split: str | None = None

    @property
    def in_folder(self) -> bool:
        return self.files != (self.path,)


@dataclass(frozen=True)
class HubId:
    repository: str
    subset: str | None
    split: str | None


def check_files_exist(config: DataConfig) -> None:
    """Refuses a wrong path at once, before anything slow is imported. Hub ids are not looked up."""
    for key, files in (("train_files", config.train_files), ("val_files", config.val_files)):
        for file in files:
            locate(file.path, validation=key == "val_files")
    template = config.chat_template if config.chat_template not in CHAT_TEMPLATE_MODES else None
    for key, path in (("format_prompt", config.format_prompt), ("chat_template", template)):
        if path is not None and not os.path.isfile(_absolute(path)):  # noqa: PTH113 (Path raises at a long name)
            raise UserError(f"data.{key} names a Jinja file, but {_missing(Path(path[:200]))}")


def locate(entry: str, validation: bool) -> LocalData | HubId:
    try:
        return _locate(entry, validation)
    except (UserError, OSError) as error:
        raise UserError(f"data.{'val' if validation else 'train'}_files: {error}") from None


def choose_split(where: object, available: Collection[str], validation: bool) -> str:
    """Returns the split to read when the entry names none."""
    for split in _VALIDATION_SPLITS if validation else ("train",):
        if split in available:
            return split
    if len(available) == 1:
        return next(iter(available))
    raise UserError(f"{where} has the splits {', '.join(sorted(available))}. Name one after an @.")


def short_names(locations: Sequence[LocalData | HubId]) -> list[str]:
    """Names each location by the shortest ending of its path that tells it from the others."""
    paths = {location.path.parts for location in locations if isinstance(location, LocalData)}
    names = []
    for location in locations:
        if isinstance(location, HubId):
            name = location.repository + (f":{location.subset}" if location.subset else "")
        else:
            parts, depth = location.path.parts, 1
            while any(other != parts and other[-depth:] == parts[-depth:] for other in paths):
                depth += 1
            name = Path(*parts[-depth:]).as_posix()
        names.append(name + (f"@{location.split}" if location.split else ""))
    return names


def _locate(entry: str, validation: bool) -> LocalData | HubId:
    name, split = entry, None
    if not _absolute(entry).exists() and (found := re.fullmatch(r"(.+)@(\w[\w\[\]:%+-]*)", entry)):
        name, split = found.groups()
    path = _absolute(name)
    if path.is_dir():
        return _in_folder(path, split, validation)
    if path.is_file():
        if path.suffix.lower() not in _SUFFIXES:
            raise UserError(f"{path} is not a kind of file that Etude reads. Save it as one of {', '.join(_SUFFIXES)}.")
        # A lone file is its own train split, as `datasets` has it.
        if split not in (None, "train") and not _names_split(path.stem, str(split)):
            raise UserError(f"{path} is a single file, so it has no split {split}. Remove @{split}.")
        return LocalData(path, (path,))
    if path.exists():
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    hub = _HUB_ID.fullmatch(name)
    if hub and path.suffix.lower() not in _SUFFIXES + _OTHER_FILE_SUFFIXES and not Path(hub["owner"]).is_dir():
        return HubId(hub["repository"], hub["subset"], split)
    raise UserError(_missing(path))


def _absolute(name: str) -> Path:
    # Links stay unresolved: in the hub's cache they lead to files without a name or a suffix.
    return Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111


def _missing(path: Path) -> str:
    neighbours = [entry.name for entry in path.parent.glob("*")]
    nearest = get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    return f"{path} does not exist. " + (f"Did you mean {nearest[0]}?" if nearest else "Check the path.")


def _in_folder(folder: Path, split: str | None, validation: bool) -> LocalData:
    if (folder / "dataset_dict.json").is_file():
        available = [state.parent.name for state in folder.glob("*/state.json")]
        split = split or choose_split(folder, available, validation)
        if split not in available:
            raise UserError(f"{folder} has no split {split}. {did_you_mean(split, available)}")
        return LocalData(folder, _saved_shards(folder / split), split)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        if split not in (None, "train", folder.name):
            raise UserError(f"{folder} holds one saved split, so it has no split {split}. Remove @{split}.")
        return LocalData(folder, _saved_shards(folder))

    files = {
        relative: file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in _SUFFIXES and file.name not in _METADATA_FILES and file.is_file()
        if "/." not in "/" + (relative := file.relative_to(folder).as_posix())
    }
    if not files:
        raise UserError(f"{folder} holds no data files. Name a folder with {', '.join(_SUFFIXES)} files.")
    available = [name for name in ("train", *_VALIDATION_SPLITS) if any(_names_split(file, name) for file in files)]
    if available and split is None:
        split = choose_split(folder, available, validation)
    if split and (available or split != "train"):
        files = {relative: file for relative, file in files.items() if _names_split(relative, split)}
        if not files:
            remedy = did_you_mean(split, available) if available else f"Remove @{split}."
            raise UserError(f"{folder} has no file with {split} in its name. {remedy}")
    kinds = {(file.parent, file.suffix.lower()): relative for relative, file in files.items()}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise UserError(
            f"{folder} holds several data sets, or one in several formats: {first} and {second}. "
            "Name a subfolder, or list the files."
        )
    return LocalData(folder, tuple(files.values()), split)


def _names_split(name: str, split: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", name, re.IGNORECASE) is not None


def _saved_shards(folder: Path) -> tuple[Path, ...]:
    """Returns the shards that `save_to_disk` wrote. Other files beside them are the caches of later `map` calls."""
    state = folder / "state.json"
    try:
        return tuple(folder / shard["filename"] for shard in json.loads(read_text(state))["_data_files"])
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{state} does not list the data set's files. Save the data set again.") from None
