"""Loads the training and validation tasks that the `data` settings name, and reports what was read.

entry -> locations -> readers -> layouts, conversion -> preparation -> store, cache -> mixing
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import Transcriber
from etude.config.data import DataConfig
from etude.data.lazy import LazyTasks
from etude.data.preparation import prepare
from etude.data.readers.files import open_source
from etude.data.readers.locations import HubId, LocalData, locate, short_names
from etude.data.readers.splits import split_of
from etude.data.sources.mixing import MixedSource
from etude.data.sources.selection import SelectingSource
from etude.data.store import Store
from etude.errors import UserError
from etude.system.text import count_of
from etude.types import Task, TaskSource


@dataclass(frozen=True)
class _Selection:
    """Selects some of the rows of one file."""

    name: str
    store: Store
    indices: NDArray[np.intp]

    @property
    def prompt_hashes(self) -> NDArray[np.uint64]:
        return self.store.prompt_hashes[self.indices]


class _Tasks(LazyTasks):
    """Concatenates selections. Each task is read from disk when it is accessed."""

    def __init__(self, selections: Sequence[_Selection]) -> None:
        self._selections = selections
        self._starts = [0, *accumulate(len(selection.indices) for selection in selections)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, place: int) -> Task:
        file = bisect_right(self._starts, place) - 1
        selection = self._selections[file]
        return selection.store.task(int(selection.indices[place - self._starts[file]]), selection.name)


class Data:
    def __init__(self, config: DataConfig, seed: int, train: list[_Selection], validation: list[_Selection]) -> None:
        self._config = config
        self._seed = seed
        self._train = train
        self.rows: Sequence[Task] = _Tasks(train)
        """These are the training rows that were kept, in file order."""
        self.train_count = len(self.rows)
        self.train_hashes, self.validation_hashes = _hashes(train), _hashes(validation)
        self.validation: Sequence[Task] = _Tasks(validation)
        self.fingerprint = _fingerprint(train, validation)
        """This hash covers the tasks' content, so it stays the same if the files move."""
        self.longest_prompt = int(_lengths(train + validation).max(initial=0))
        self.has_images = any(file.store.has_images for file in train + validation)
        self.report: list[str] = []
        self.warnings: list[str] = []

    def source(self, group_size: int = 8) -> TaskSource:
        """Returns a new source of training tasks, at the start of its first epoch."""
        if not self._train:
            raise UserError("There is nothing to train on. Set data.train_files or data.generator.")
        weights = _weights(self._config)
        pools = [_Tasks([selection]) for selection in self._train] if weights else [_Tasks(self._train)]
        if self._config.selection == "informative":
            return SelectingSource(pools, weights or [1.0], self._seed, self._config, group_size)
        return MixedSource(pools, weights or [1.0], self._seed, self._config.shuffle)


def load_data(config: DataConfig, renderer: PromptRenderer, seed: int, transcriber: Transcriber | None = None) -> Data:
    entries = [(file.path, False) for file in config.train_files] + [(file.path, True) for file in config.val_files]
    locations = [locate(path, held_out) for path, held_out in entries]
    train: list[_Selection] = []
    validation: list[_Selection] = []
    for (_, held_out), location, name in zip(entries, locations, short_names(locations), strict=True):
        source = open_source(location, name, config, held_out)
        store = prepare(source, config, renderer, held_out, transcriber)
        (validation if held_out else train).append(_Selection(source.name, store, np.arange(len(store))))

    report = [*_file_reports("train", train), *_file_reports("validation", validation)]
    warnings = [f"{file.name}: {warning}" for file in chain(train, validation) for warning in file.store.warnings]
    of_other_splits, unread = _files_left_out(locations)
    report += of_other_splits
    warnings += unread
    if config.val_overlap == "drop" and validation:
        train, dropped = _without_validation_prompts(train, validation)
        warnings += dropped
    if config.splits_rows:
        train, validation = _hold_out(train, config.val_fraction)
        report.append(f"held out {count_of(len(_Tasks(validation)), 'training row')} for validation")
    if weights := _weights(config):
        shares = (f"{file.name} {weight / sum(weights):.1%}" for file, weight in zip(train, weights, strict=True))
        report.append(f"share of draws: {', '.join(shares)}")
    roles, noun = (("train", train), ("validation", validation)), "row" if transcriber else "prompt"
    report += [_length_report(f"{role} {noun}", files) for role, files in roles if files]

    data = Data(config, seed, train, validation)
    data.report = report
    data.warnings = list(dict.fromkeys(warnings + _overlaps(train, validation)))
    return data


def _files_left_out(locations: Sequence[LocalData | HubId]) -> tuple[list[str], list[str]]:
    """Names the files that lie in the given folders and that no entry reads.

    Returns lines of the report for those whose names put them in another split, and warnings for the rest.
    """
    local = [location for location in locations if isinstance(location, LocalData)]
    settled = {file for location in local for file in location.files}
    report, warnings = [], []
    for location in filter(lambda location: location.left_out, local):
        names = [name for name in location.left_out if location.path / name not in settled]
        settled.update(location.path / name for name in names)
        own = (None, split_of(location.files[0].relative_to(location.path).as_posix()))
        if elsewhere := [name for name in names if split_of(name) not in own]:
            report.append(f"{location.path.name}: not read, since the name gives another split: {_listed(elsewhere)}")
        if unsorted := [name for name in names if split_of(name) in own]:
            warnings.append(
                f"{location.path.name}: not read, for want of the split's name or a known format: {_listed(unsorted)}."
            )
    return report, warnings


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)


def _without_validation_prompts(
    train: list[_Selection], validation: list[_Selection]
) -> tuple[list[_Selection], list[str]]:
    """Returns the training rows whose prompts are not held out, and a warning for each file that lost some.

    A file that holds nothing else stays whole, since the user has then named those rows for training.
    """
    held_out, kept, warnings = _hashes(validation), [], []
    for file in train:
        shared = np.isin(file.prompt_hashes, held_out)
        if shared.any() and not shared.all():
            first = file.store.task(int(file.indices[shared][0]), file.name).id
            warnings.append(
                f"{file.name}: dropped {count_of(int(shared.sum()), 'row')} (first: {first}): the prompt is in the "
                "validation data too. To train on such rows, set data.val_overlap to keep."
            )
            file = replace(file, indices=file.indices[~shared])
        kept.append(file)
    return kept, warnings


def _weights(config: DataConfig) -> list[float] | None:
    weights = [file.weight for file in config.train_files]
    return [weight or 1.0 for weight in weights] if any(weights) else None


def _hold_out(files: list[_Selection], fraction: float) -> tuple[list[_Selection], list[_Selection]]:
    """Splits the rows into training and validation.

    Each file's lowest prompt hashes are held out, so that no prompt ends up on both sides.
    """
    chosen = []
    for file in files:
        count = min(max(1, round(fraction * len(file.indices))), len(file.indices) - 1)
        chosen.append(np.sort(file.prompt_hashes)[:count])
    held_hashes = np.concatenate(chosen)
    train, validation = [], []
    for file in files:
        held = np.isin(file.prompt_hashes, held_hashes)
        if held.all() or not len(held_hashes):
            raise UserError(
                f"data.val_fraction: {file.name} has too few different prompts to hold some out. "
                "Lower it, or set data.val_files."
            )
        train.append(replace(file, indices=file.indices[~held]))
        validation.append(replace(file, indices=file.indices[held]))
    return train, validation


def _overlaps(train: list[_Selection], validation: list[_Selection]) -> list[str]:
    if not train or not validation:
        return []
    trained = _hashes(train)
    warnings = []
    for file in validation:
        shared = file.indices[np.isin(file.prompt_hashes, trained)]
        if len(shared):
            warnings.append(
                f"{file.name}: the training data also holds {len(shared):,} of its "
                f"{count_of(len(file.indices), 'validation prompt')} (first: "
                f"{file.store.task(int(shared[0]), file.name).id}), so the validation score will be too high."
            )
    return warnings


def _fingerprint(train: list[_Selection], validation: list[_Selection]) -> str:
    digest = hashlib.sha256()
    for role, files in (("train", train), ("validation", validation)):
        for file in files:
            digest.update(f"{role} {file.store.content_hash} {len(file.indices)}".encode())
            digest.update(file.indices.astype("<u8").tobytes())
    return digest.hexdigest()


def _hashes(files: list[_Selection]) -> NDArray[np.uint64]:
    return np.concatenate([np.zeros(0, np.uint64), *(file.prompt_hashes for file in files)])


def _lengths(files: list[_Selection]) -> NDArray[np.uint64]:
    return np.concatenate([np.zeros(0, np.uint64), *(file.store.lengths[file.indices] for file in files)])


def _file_reports(role: str, files: list[_Selection]) -> Iterator[str]:
    for file in files:
        layout, *notes = file.store.notes
        yield f"{file.name} ({role}): {layout}"
        yield from (f"{file.name}: {note}" for note in notes)


def _length_report(noun: str, files: list[_Selection]) -> str:
    lengths = _lengths(files)
    return (
        f"{count_of(len(lengths), noun)}: {lengths.min():,} to {lengths.max():,} tokens, "
        f"median {np.median(lengths):,.0f}"
    )
