"""The images of a row: in a column of their own, or within its messages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.config.data import DataConfig
from etude.images.decoding import BadImage
from etude.images.finding import Finder, source_in
from etude.images.picture import Pictures
from etude.tasks.columns import IMAGE_COLUMNS, is_blank, look_up, unpack
from etude.tasks.layouts import Layout
from etude.tasks.messages import is_conversation, is_image_part
from etude.tasks.rows import Row, RowError


class RowImages:
    def __init__(self, config: DataConfig, folder: Path | None) -> None:
        """`folder` holds the data's files."""
        self._config, self._folder = config, folder

    @property
    def anchors(self) -> list[str]:
        """Beside the settings, what decides where a relative path leads."""
        return [str(self._folder and self._folder.absolute()), str(Path.cwd())]

    def read(self, row: Row, layout: Layout) -> Pictures | None:
        keys = (layout.image,) if layout.image else IMAGE_COLUMNS
        given = (_listed(look_up(row.columns, key)) for key in keys if key != layout.prompt)
        values = next(filter(None, given), None) or list(_in_messages(look_up(row.columns, layout.prompt or "chosen")))
        if not values:
            return None
        config = self._config
        folders = [Path(config.image_dir)] if config.image_dir else []
        folders += (
            [(self._folder / row.part).parent if row.part else self._folder, self._folder] if self._folder else []
        )
        places = dict.fromkeys(folder.absolute() for folder in (*folders, Path()))
        finder = Finder(list(places), config.image_urls.limits)
        try:
            return Pictures(map(finder.picture, values))
        except BadImage as error:
            raise RowError(str(error)) from None


def _listed(cell: Any) -> list[Any]:
    if is_blank(cell):
        return []
    value = unpack(cell)
    values = value if isinstance(value, list) else [value]
    return [one for one in values if not (all(map(is_blank, one.values())) if isinstance(one, dict) else is_blank(one))]


def _in_messages(prompt: Any) -> Iterator[Any]:
    turns = unpack(prompt) if is_conversation(prompt) else []
    for turn in turns if isinstance(turns, list) else [turns]:
        content: Any = look_up(turn, "content") if isinstance(turn, dict) else None
        for part in content if isinstance(content, list) else [content]:
            if is_image_part(part) and (source := source_in(part)) is not None:
                yield source
