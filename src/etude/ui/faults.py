"""Finds the field that a mistake belongs to: a file that is missing, or the cause of a refusal by `etude check`."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from etude.config.tree import Config
from etude.data.readers.locations import (
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    EXCEL_SUFFIXES,
    JSON_SUFFIXES,
    TEXT_SUFFIX,
    check_files_exist,
    locate,
)
from etude.errors import UserError
from etude.system.user_code import named_file
from etude.ui.form import Texts

_DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES, *EXCEL_SUFFIXES, TEXT_SUFFIX)
_FILE_NAME = re.compile(r"[\w.-]+\.[A-Za-z]\w+")


def missing_files(config: Config) -> Iterator[str]:
    """Yields an error for each single file that the config names, and that does not exist.

    This is quick enough for every keystroke, since folders and patterns are left to the check.
    """
    for files, validation in ((config.data.train_files, False), (config.data.val_files, True)):
        for path in (file.path for file in files):
            if path.lower().endswith(_DATA_SUFFIXES) and not glob.has_magic(path) and not _exists(path):
                try:
                    locate(path, validation)
                except UserError as error:
                    yield str(error)
    try:
        check_files_exist(config.data.model_copy(update={"train_files": (), "val_files": ()}))
    except UserError as error:
        yield str(error)
    for code in config.user_code:
        if isinstance(code, str) and not code.startswith("~") and (file := named_file(code)) and not _exists(file):
            yield f"There is no file {file} in {Path.cwd()}." if not file.is_absolute() else f"There is no file {file}."


def field_at_fault(message: str, texts: Texts) -> str:
    """Returns the key among `texts` that an error is about, or '' if it names none. Empty fields are among them."""
    first_line = message.partition("\n")[0]
    words = [word.rstrip(".") for word in re.findall(r"[\w.]+", first_line)]
    keys = [
        key
        for index, word in enumerate(words)
        for key in (word, f"{word}.kind", f"{word}.path")
        if key in texts and ("." in word or not index)
    ]
    if keys and first_line.startswith(keys[0].removesuffix(".kind").removesuffix(".path")):
        return keys[0]
    if re.match(r"(?:The )?[Rr]ewards? ", first_line) and "reward" in texts:
        return "reward"
    files = set(_FILE_NAME.findall(first_line))
    naming_a_file = [key for key, text in texts.items() if key != "run.dir" and files & set(_FILE_NAME.findall(text))]
    return next(iter(naming_a_file + keys), "")


def _exists(path: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 - these take any text
