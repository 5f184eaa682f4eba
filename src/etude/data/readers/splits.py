"""Sorts a folder's files into splits by their names, so that a held-out file is never taken for training data."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from etude.errors import UserError

# These are the words that `datasets` knows, and a few more for held-out data. Each may be followed by `set` or `data`.
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|minival",
    "test": "tests?|testing|evals?|evaluation|hold[-_ ]?out|held[-_ ]?out|devtest|testdev|testmini",
}
_NAMES = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{_NAMES})(?:sets?|data|datasets?)?(?![a-z])")
_PREFERRED = ("train", "validation", "val", "valid", "dev", "eval", "test")
_SHARD = re.compile(r"(?P<start>.*?)(?P<index>\d+)[-_]of[-_](?P<count>\d+)")
_MOST_SHARDS = 1_000_000


def split_word(path: str) -> str | None:
    """Returns the word by which a relative path names its split, such as `dev` or `trainset`, or None.

    A folder whose whole name is such a word decides. Otherwise the last one does, as in `unit_test_train.jsonl`.
    """
    *folders, _ = (spelled := _spelled(path)).split("/")
    found = [word for word in map(_SPLIT_WORD.fullmatch, folders) if word] or list(_SPLIT_WORD.finditer(spelled))
    return found[-1][0] if found else None


@lru_cache(maxsize=1024)
def split_of(path: str) -> str | None:
    """Returns `train`, `validation` or `test` if a relative path names that split, and otherwise None."""
    word = _SPLIT_WORD.fullmatch(split_word(path) or "")
    return word.lastgroup if word else None


def files_of_split(paths: Collection[str], split: str) -> list[str]:
    """Returns the paths that belong to the split that a user named, which may be any word in their names."""
    word = re.compile(rf"(?<![a-z]){re.escape(_spelled(split))}(?![a-z])")
    named = [path for path in paths if word.search(_spelled(path))]
    if not _SPLIT_WORD.fullmatch(_spelled(split)):
        return named
    alike = [path for path in paths if split_of(path) == split_of(split)]
    return [path for path in named if split_of(path) == split_of(split)] or alike


def choose_split(where: object, available: Collection[str], validation: bool) -> str:
    """Returns the split to read when the entry names none. A held-out one is never chosen for training."""
    for wanted in ("validation", "test") if validation else ("train",):
        if alike := [split for split in available if split_of(split) == wanted]:
            available = [word for word in _PREFERRED if word in alike][:1] or alike
            break
    if len(available) != 1:
        raise UserError(f"{where} has the splits {', '.join(sorted(available))}. Name one after an @.")
    (only,) = available
    if not validation and split_of(only) not in (None, "train"):
        raise UserError(f"{where} has only the held-out split {only}. To train on it all the same, add @{only}.")
    return only


def missing_shard(read: Iterable[str], present: Iterable[str]) -> str | None:
    """Names a shard that belongs with those in `read` and is not `present`, going by names like `00001-of-00003`."""
    indices: dict[tuple[str, int], set[int]] = {}
    for shard in filter(None, map(_SHARD.match, present)):
        indices.setdefault((shard["start"], int(shard["count"])), set()).add(int(shard["index"]))
    for shard in filter(None, map(_SHARD.match, read)):
        there = indices[shard["start"], count := int(shard["count"])]
        first = int(count in there and 0 not in there)  # some writers count from 1
        if len(there) < count <= _MOST_SHARDS:
            index = next(index for index in range(first, first + count) if index not in there)
            return f"{shard['start']}{index:0{len(shard['index'])}}{shard[0][shard.end('index') :]}"
    return None


def _spelled(path: str) -> str:
    """Returns the path in lower case, with `_` between the words of a name like `MathTest` or `MATHTest`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", path).lower()
