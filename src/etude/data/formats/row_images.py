"""Finds a row's images, in a column of their own or inside its messages."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.chat.image_marks import MARK
from etude.config.data import DataConfig
from etude.data.columns import IMAGE_COLUMNS, is_blank, look_up
from etude.data.formats.layouts import Layout
from etude.data.formats.messages import is_conversation, is_image_part
from etude.data.rows import Findings, Row, RowError
from etude.images.decoding import BadImage
from etude.images.finding import Finder, source_in
from etude.images.image_ref import ImageRefs
from etude.system.literals import unpack
from etude.system.text import count_of
from etude.types import Task, as_messages

_NAME_FOR_IMAGES = re.compile(r"(?i)image|img|photo|picture")


class RowImages:
    """Reads the images of one file's rows, which must be passed to it in order."""

    def __init__(self, config: DataConfig, folder: Path | None, *, wanted: bool) -> None:
        """Creates a reader. `folder` holds the data's files, and `wanted` is whether the model takes images."""
        self._config, self._folder, self._wanted = config, folder, wanted
        self._rows = self._rows_with_images = self._rows_with_marks_alone = 0
        self._first_marks_alone = ""

    @property
    def anchors(self) -> list[str]:
        """Returns the folders that, along with the settings, decide what a relative image path resolves to."""
        return [str(self._folder and self._folder.absolute()), str(Path.cwd())]

    def read(self, row: Row, task: Task, layout: Layout, findings: Findings) -> ImageRefs | None:
        keys = (layout.image,) if layout.image else IMAGE_COLUMNS
        given = (_listed(look_up(row.columns, key)) for key in keys if key != layout.prompt)
        parts = list(_image_parts(look_up(row.columns, layout.prompt or "chosen")))
        values = next(filter(None, given), None) or list(filter(None, map(source_in, parts)))
        self._rows += 1
        if values:
            self._rows_with_images += 1
            return self._image_refs(values, row, findings)
        if parts:
            raise RowError("a message has an image part, and the row has no image. Add it, or set data.image_key.")
        if self._wanted:
            self._note_what_is_unseen(row, task, findings)
        return None

    def mismatch(self) -> str | None:
        """Returns an error message if some row had image marks but no images.

        Call it after all rows are read. In a file without images, a rare `<image>` is taken as plain text.
        """
        rare = not self._rows_with_images and 2 * self._rows_with_marks_alone < self._rows
        return None if rare else self._first_marks_alone or None

    def _image_refs(self, values: list[Any], row: Row, findings: Findings) -> ImageRefs:
        folders = [Path(self._config.image_dir)] if self._config.image_dir else []
        if self._folder:
            folders += [(self._folder / row.part).parent if row.part else self._folder, self._folder]
        distinct_folders, limits = (
            list(dict.fromkeys(folder.absolute() for folder in folders)),
            self._config.image_urls.limits,
        )
        anywhere = Finder(list(dict.fromkeys([*distinct_folders, Path.cwd()])), limits)
        try:
            images = ImageRefs(map(anywhere.image_ref, values))
        except BadImage as error:
            raise RowError(str(error)) from None
        for value, ref in zip(values, images.refs, strict=True):
            if distinct_folders and isinstance(ref.source, str) and Finder(distinct_folders).find(value) is None:
                findings.row_warnings.add(
                    "{rows}: an image is not beside the data, so the one in the working folder was taken. "
                    "If that is right, set data.image_dir=.",
                    row,
                )
                break
        return images

    def _note_what_is_unseen(self, row: Row, task: Task, findings: Findings) -> None:
        if marks := sum(message["content"].count(MARK) for message in as_messages(task.prompt)):
            self._rows_with_marks_alone += 1
            self._first_marks_alone = self._first_marks_alone or (
                f"{task.id}: the prompt has {count_of(marks, f'{MARK} mark')} for 0 images. "
                "Give one for each, or name their column in data.image_key."
            )
        for name, value in task.extra.items():
            if _NAME_FOR_IMAGES.search(name) and not is_blank(value):
                findings.row_warnings.add(
                    f"{{rows}}: the model is shown no image. If {name[:40]} holds one, set data.image_key.", row
                )
                break


def _listed(cell: Any) -> list[Any]:
    if is_blank(cell):
        return []
    value = unpack(cell)
    values = value if isinstance(value, list) else [value]
    return [one for one in values if not (all(map(is_blank, one.values())) if isinstance(one, dict) else is_blank(one))]


def _image_parts(prompt: Any) -> Iterator[Any]:
    turns = unpack(prompt) if is_conversation(prompt) else []
    for turn in turns if isinstance(turns, list) else [turns]:
        content = look_up(turn, "content") if isinstance(turn, dict) else None
        yield from filter(is_image_part, content if isinstance(content, list) else [content])
