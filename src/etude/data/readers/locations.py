"""Finds what an entry of `train_files` or `val_files` names: a file, a pattern, a folder's split, or a hub data set."""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from etude.config.data import CHAT_TEMPLATE_MODES, DataConfig
from etude.data.readers.compressed import OPENERS, content_suffix
from etude.data.readers.excel_rows import sheets_in
from etude.data.readers.splits import choose_split, files_of_split, missing_shard, split_of, split_word
from etude.errors import UserError, did_you_mean
from etude.system.file_patterns import files_matching, split_pattern
from etude.system.text import read_text

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
TEXT_SUFFIX = ".txt"
"""Such a file is read only where it is named, since in a folder it is usually a note."""
_SUFFIXES = JSON_SUFFIXES + CSV_SUFFIXES + ARROW_SUFFIXES + EXCEL_SUFFIXES
_UNREAD_DATA_SUFFIXES = (".txt", ".xls", ".ods", ".zip", ".tar", ".tgz", ".7z", ".pkl", ".feather", ".xml", *OPENERS)
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<subset>[\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class LocalData:
    path: Path
    files: tuple[Path, ...]
    split: str | None = None
    left_out: tuple[str, ...] = ()
    """These are the paths, within `path`, of the other files that may hold rows."""
    pattern: str | None = None
    """The files were found in `path` by this pattern."""
    sheets: Mapping[Path, str] = field(default_factory=dict)
    """Maps each workbook among the files to the sheet that is read."""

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


def short_names(locations: Sequence[LocalData | HubId]) -> list[str]:
    """Names each location by the shortest ending of its path that tells it from the others."""
    local = [location for location in locations if isinstance(location, LocalData)]
    paths = {location.path.parts for location in local}
    names = []
    for location in locations:
        if isinstance(location, HubId):
            name = location.repository + (f":{location.subset}" if location.subset else "")
        else:
            parts, depth = location.path.parts, 1
            while any(other != parts and other[-depth:] == parts[-depth:] for other in paths):
                depth += 1
            name = Path(*parts[-depth:]).as_posix()
            if location.pattern and sum(other.path == location.path for other in local) > 1:
                name += f":{location.pattern}"
        names.append(name + (f"@{location.split}" if location.split else ""))
    return names


def _locate(entry: str, validation: bool) -> LocalData | HubId:
    name, split = entry, None
    with_split = re.fullmatch(r"(.+)@(\w[\w\[\]:%+-]*)", entry) or re.fullmatch(r"(?i)(.+\.xls[xm])@(.+)", entry)
    if with_split and not _absolute(entry).exists():
        name, split = with_split.groups()
    path = _absolute(name)
    if path.is_dir():
        return _in_folder(path, split, validation)
    if path.is_file():
        return _in_file(path, split, validation)
    if path.exists():
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    folder, pattern = split_pattern(path)
    if glob.has_magic(pattern):
        if not (matching := files_matching(folder, pattern)):
            raise UserError(f"no file matches {path}. Check the pattern.")
        return _among(folder, matching, split or split_word(pattern), validation, pattern)
    hub, is_file = _HUB_ID.fullmatch(name), path.suffix.lower() in (*_SUFFIXES, *_UNREAD_DATA_SUFFIXES, ".yaml")
    if hub and not is_file and not Path(hub["owner"]).is_dir():
        return HubId(hub["repository"], hub["subset"], split)
    raise UserError(_missing(path))


def _in_file(path: Path, split: str | None, validation: bool) -> LocalData:
    if not _is_readable(path) and path.suffix.lower() != TEXT_SUFFIX:
        raise UserError(f"{path} is not a kind of file that Etude reads. Save it as one of {', '.join(_SUFFIXES)}.")
    if path.suffix.lower() in EXCEL_SUFFIXES:
        return LocalData(path, (path,), split, sheets={path: _sheet(path, split, validation)})
    # A lone file is its own train split, as `datasets` has it.
    if split not in (None, "train") and not files_of_split([path.name], str(split)):
        raise UserError(f"{path} is a single file, so it has no split {split}. Remove @{split}.")
    return LocalData(path, (path,))


def _sheet(workbook: Path, named: str | None, validation: bool) -> str:
    if not (sheets := sheets_in(workbook)):
        raise UserError(f"{workbook} has no rows. Check that it was saved in full.")
    if named is None:
        likely = [sheet for sheet, has_tasks in sheets.items() if has_tasks or split_of(sheet)]  # not a page of notes
        return next(iter(sheets)) if len(sheets) == 1 else choose_split(workbook, likely or sheets, validation)
    if not (found := [sheet for sheet in sheets if sheet.casefold() == named.casefold()]):
        raise UserError(f"{workbook} has no sheet {named}. {did_you_mean(named, sheets)}")
    return found[0]


def _is_readable(file: Path) -> bool:
    return content_suffix(file) in (JSON_SUFFIXES + CSV_SUFFIXES if file.suffix.lower() in OPENERS else _SUFFIXES)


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
    return _among(folder, files_matching(folder, "**"), split, validation)


def _among(
    folder: Path, names: Sequence[str], split: str | None, validation: bool, pattern: str | None = None
) -> LocalData:
    """Chooses the files to read among `names`, which are paths within `folder`."""
    names = [name for name in names if _may_hold_rows(name)]
    if not (readable := [name for name in names if _is_readable(Path(name))]):
        raise UserError(f"{folder} holds no data files. Name a folder with {', '.join(_SUFFIXES)} files.")
    chosen, split = _of_split(folder, readable, split, validation)
    _check_is_one_data_set(folder, chosen, may_differ=pattern is not None)
    _check_has_every_shard(folder, chosen)
    files = tuple(folder / name for name in sorted(chosen, key=Path))
    sheets = {file: _sheet(file, None, validation) for file in files if file.suffix.lower() in EXCEL_SUFFIXES}
    return LocalData(folder, files, split, tuple(sorted({*names} - {*chosen})), pattern, sheets)


def _may_hold_rows(name: str) -> bool:
    """False for notes and images, and for what programs leave beside the data, such as Excel's lock file."""
    file = Path(name)
    if file.name in _METADATA_FILES or file.name.startswith("~$") or name.startswith("__MACOSX/"):
        return False
    is_note = file.name.lower() in ("readme.txt", "license.txt", "requirements.txt")
    return not is_note and any(suffix.lower() in (*_SUFFIXES, *_UNREAD_DATA_SUFFIXES) for suffix in file.suffixes)


def _of_split(folder: Path, names: list[str], split: str | None, validation: bool) -> tuple[list[str], str | None]:
    """Returns the files of the named split, or else of the one that suits the purpose, and that split's name."""
    if split == "all" and not files_of_split(names, split):  # as in `datasets`
        return names, split
    available = sorted(set(filter(None, map(split_word, names))))
    kinds = set(map(split_of, available))
    if (unsorted := [name for name in names if not split_word(name)]) and "train" not in kinds:
        if split == "train" or not (split or (validation and available)):
            return unsorted, split
    elif unsorted and validation and not split and kinds == {"train"}:
        raise UserError(f"{folder} has training files, and none that is named for validation. Name the file to use.")
    if split is None and kinds == {split_of(folder.name)}:  # the folder's own name says which split it is
        return names, available[0]
    split = split or choose_split(folder, available, validation)
    if not (chosen := files_of_split(names, split)):
        remedy = did_you_mean(split, available) if available else f"Remove @{split}."
        raise UserError(f"{folder} has no file with {split} in its name. {remedy}")
    # A word such as `algebra` is no split's name, and may stand in `algebra_train` and `algebra_test` alike.
    return chosen if split_of(split) else _of_split(folder, chosen, None, validation)[0], split


def _check_is_one_data_set(folder: Path, names: list[str], *, may_differ: bool) -> None:
    """Refuses a file that is there in two formats and, unless they `may_differ`, a mix of formats or folders."""
    stems: dict[Path, str] = {}
    for name in names:
        file, first = Path(name), Path(names[0])
        twin = stems.setdefault(
            (file.with_suffix("") if file.suffix.lower() in OPENERS else file).with_suffix(""), name
        )
        differs = (file.parent, content_suffix(file)) != (first.parent, content_suffix(first))
        if twin != name or (differs and not may_differ):
            raise UserError(
                f"{folder} holds several data sets, or one in several formats: {names[0] if twin == name else twin} "
                f"and {name}. Name a subfolder, or list the files."
            )


def _check_has_every_shard(folder: Path, names: list[str]) -> None:
    parents = {glob.escape(Path(name).parent.as_posix()) for name in names}
    present = [name for parent in parents for name in files_matching(folder, f"{parent}/*") if _is_readable(Path(name))]
    if shard := missing_shard(names, present):
        raise UserError(f"{folder} lacks the shard {shard}. Download it, or list the files that are to be read.")


def _saved_shards(folder: Path) -> tuple[Path, ...]:
    """Returns the shards that `save_to_disk` wrote. Other files beside them are the caches of later `map` calls."""
    state = folder / "state.json"
    try:
        return tuple(folder / shard["filename"] for shard in json.loads(read_text(state))["_data_files"])
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{state} does not list the data set's files. Save the data set again.") from None
