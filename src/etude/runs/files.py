"""Writes files so that they survive a kill or a power cut at any moment."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.system.removal import remove_scratch
from etude.system.secrets import without_known_secrets

_TRIES = 40
# JSON allows these characters unescaped, but many readers treat them as line ends.
_LINE_LIKE = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


def json_lines(records: Iterable[Any]) -> str:
    lines = (json.dumps(without_known_secrets(record), ensure_ascii=False, default=str) for record in records)
    return "".join(line.translate(_LINE_LIKE) + "\n" for line in lines)


def append(path: Path, content: str | bytes) -> None:
    with path.open("ab") as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces a file atomically: a reader sees the old content or the new, never a part."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    remove_scratch(partial)
    append(partial, content)
    for _ in range(_TRIES):
        with suppress(PermissionError):  # Windows refuses while a reader, such as the web page, has the file open
            partial.replace(path)
            break
        time.sleep(0.05)
    else:
        partial.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder, and does not need to
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Maps each step to the entry of `folder` that `step_name` named for it, oldest first."""
    numbers = {path: path.name.removeprefix("step-").removesuffix(suffix) for path in folder.glob(f"step-*{suffix}")}
    return dict(
        sorted(
            (int(number), path)
            for path, number in numbers.items()
            if number.isdecimal() and path.name == step_name(int(number)) + suffix
        )
    )
