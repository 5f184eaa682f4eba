"""A run's config has absolute paths. When its whole project moves or is copied, the files have a second place."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.system.user_code import named_file


@dataclass(frozen=True)
class Move:
    old: Path
    new: Path

    @classmethod
    def of_run(cls, old: str, new: str | Path) -> "Move":
        """Of the widest folder within which the run has kept its place."""
        before, now = Path(old), Path(os.path.abspath(new))  # noqa: PTH100
        while before.name and before.name == now.name:
            before, now = before.parent, now.parent
        return cls(before, now)

    def followed(self, tree: Any) -> Any:
        """With each path that leads nowhere now, but does in the new place, changed to that."""
        if isinstance(tree, dict):
            return {key: self.followed(inner) for key, inner in tree.items()}
        if isinstance(tree, list):
            return list(map(self.followed, tree))
        twin = self._twin(tree)
        return twin if twin and not _exists(tree) else tree

    def left_behind(self, tree: Any) -> Iterator[str]:
        """The paths that still lead to the old place, though the new one has such a file too."""
        if isinstance(tree, dict | list):
            for inner in tree.values() if isinstance(tree, dict) else tree:
                yield from self.left_behind(inner)
        elif self._twin(tree) and _exists(tree) and self.old.resolve() != self.new.resolve():
            yield tree

    def _twin(self, value: Any) -> str | None:
        old, new = (os.path.join(folder, "") for folder in (self.old, self.new))  # noqa: PTH118
        if old == new or not isinstance(value, str) or not value.startswith(old):
            return None
        twin = new + value.removeprefix(old)
        return twin if _exists(twin) else None


def _exists(setting: str) -> bool:
    """A path may end in `:function` or `@split`."""
    readings = (setting, named_file(setting), setting.rpartition("@")[0])
    return any(os.path.exists(path) for path in readings if path)  # noqa: PTH110
