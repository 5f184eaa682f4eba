"""Uploads an export to the Hugging Face hub in one commit, with no local path in it."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from etude.api.export.destination import MODEL_FILES
from etude.errors import RunError, UserError
from etude.runs.model_card import without_folders
from etude.system.removal import recorded_files
from etude.system.secrets import scrubbed

log = logging.getLogger("etude")

_CARD = "README.md"


class HubRepository:
    def __init__(self, name: str, out: Path, *, is_file: bool, public: bool, overwrite: bool) -> None:
        """Checks that the export `out` may go to the repository `name`, before any slow work. It changes nothing."""
        try:
            validate_repo_id(name)
            if "/" not in name:
                raise HFValidationError(name)
        except HFValidationError:
            raise UserError(f"--push-to-hub takes OWNER/NAME, and {name} is not of that form.") from None
        if not get_token():
            raise UserError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        self._name, self._out, self._is_file, self._public, self._overwrite = name, out, is_file, public, overwrite
        self._api = HfApi()
        with self._explained(UserError):
            self._files_there()

    def push(self, card: str, message: str) -> None:
        """Uploads the export's own files. A folder holds its card, and a single file is given `card`."""
        with self._explained(RunError, f" The export is in {self._out}. To try again, add --overwrite."):
            self._api.create_repo(self._name, private=not self._public, exist_ok=True)
            there = self._files_there()  # again, since someone may have made the repository meanwhile
            files: dict[str, Path | bytes] = {self._out.name: self._out}
            if not self._is_file:
                files = {name: _as_published(self._out / name) for name in recorded_files(self._out)}
            elif _CARD not in there or {name for name in there if not name.startswith(".")} == {_CARD, self._out.name}:
                files[_CARD] = card.encode()  # a card that also describes other files stays
            stale = [name for name in self._in_the_way(there) if name not in files]
            operations: list[Any] = [
                *(CommitOperationAdd(*file) for file in files.items()),
                *map(CommitOperationDelete, stale),
            ]
            self._api.create_commit(self._name, operations, commit_message=message)
        log.info(f"Pushed {len(files)} files to {self._name}.")

    def _files_there(self) -> list[str]:
        """Returns the repository's files, or raises `UserError` if pushing would publish or replace without leave."""
        try:
            info = self._api.model_info(self._name)
        except RepositoryNotFoundError:
            return []
        if bool(info.private) == self._public:
            now, remedy = ("private", "Remove") if info.private else ("public", "To publish this model there, add")
            raise UserError(f"{self._name} is {now}, and Etude does not change that. {remedy} --public.")
        there = [file.rfilename for file in info.siblings or ()]
        if (taken := self._in_the_way(there)) and not self._overwrite:
            raise UserError(f"{self._name} already holds {', '.join(taken[:5])}. To replace them, add --overwrite.")
        return there

    def _in_the_way(self, there: list[str]) -> list[str]:
        """Returns the files that the export would replace, or that would be loaded as a part of it."""
        if self._is_file:
            return [name for name in there if name == self._out.name]
        return [name for name in there if "/" not in name and any(fnmatch(name, pattern) for pattern in MODEL_FILES)]

    @contextmanager
    def _explained(self, kind: type[Exception], remedy: str = "") -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the hub's client and its HTTP library each have their own kinds
            cause = scrubbed(" ".join(str(error).split()))[:400].rstrip(".") or type(error).__name__
            raise kind(f"Cannot push to {self._name}: {cause}.{remedy}") from None


def _as_published(file: Path) -> Path | bytes:
    """Returns a file, or for a config that names a local model or file, its text with only the last part of each."""
    if not file.name.endswith("config.json"):
        return file

    def published(settings: Any, is_a_place: bool = False) -> Any:
        if isinstance(settings, Mapping):
            return {key: published(inner, key.endswith(("_path", "_file", "_dir"))) for key, inner in settings.items()}
        return without_folders(settings) if is_a_place else settings

    settings = json.loads(file.read_bytes())
    if (changed := published(settings)) == settings:
        return file
    if (base := changed.get("base_model_name_or_path")) != settings.get("base_model_name_or_path"):
        log.warning(f"The adapter's base is a local folder, so on the hub it is named only as {base}.")
    return (json.dumps(changed, indent=2, ensure_ascii=False) + "\n").encode()
