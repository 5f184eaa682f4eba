"""Updates the absolute paths in a run's config after its whole project has been moved or copied."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.system.file_patterns import matches_a_path
from etude.system.user_code import named_file


@dataclass(frozen=True)
class Move:
    """Records that the folder `old` is now at `new`."""

    old: Path
    new: Path

    @classmethod
    def of_run(cls, old: str, new: str | Path) -> "Move":
        """Returns the move of the outermost folder within which the run has kept its relative path."""
        before, now = Path(old), Path(os.path.abspath(new))  # noqa: PTH100
        while before.name and before.name == now.name:
            before, now = before.parent, now.parent
        return cls(before, now)

    def followed(self, tree: Any) -> Any:
        """Returns `tree` with each path into the old folder replaced by its new location, if that exists."""
        if isinstance(tree, dict):
            return {key: self.followed(inner) for key, inner in tree.items()}
        if isinstance(tree, list):
            return list(map(self.followed, tree))
        return self._moved_path(tree) or tree

    def _moved_path(self, value: Any) -> str | None:
        old, new = (os.path.join(folder, "") for folder in (self.old, self.new))  # noqa: PTH118
        if not isinstance(value, str) or not value.startswith(old) or self.old.resolve() == self.new.resolve():
            return None
        moved = new + value.removeprefix(old)
        return moved if _exists(moved) else None


def _exists(setting: str) -> bool:
    """True if the setting names a path that exists. It may end in `:function` or `@split`."""
    readings = (setting, named_file(setting), setting.rpartition("@")[0])
    return any(matches_a_path(str(path)) for path in readings if path)
