"""Uses the hub's cache at once when there is no network, where the hub client would retry each file for minutes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache

log = logging.getLogger("etude")

_FIRST_FILES = ("config.json", "adapter_config.json")
_TIMEOUT_SECONDS = 10


@contextmanager
def from_cache_if_offline(path: str) -> Iterator[None]:
    """Puts the hub client in offline mode for the block, if `path` is cached and the hub cannot be reached."""
    if constants.HF_HUB_OFFLINE or Path(path).is_dir() or not _cached_and_unreachable(path):
        yield
        return
    try:
        with offline():
            yield
    except OSError:  # the cached copy lacks a file, so ask again next time: the network may be back
        _cached_and_unreachable.cache_clear()
        raise


@contextmanager
def offline() -> Iterator[None]:
    """Puts the hub client in offline mode for the block.

    The client reads HF_HUB_OFFLINE only once, at import, and `datasets.load_dataset` takes no `local_files_only`, so
    this sets the client's global.
    """
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def folder_of_model(path: str) -> Path | None:
    """Returns a model's own folder, or for a hub id the folder of its cached copy, if there is one."""
    if Path(path).is_dir():
        return Path(path)
    file = try_to_load_from_cache(path, "config.json")
    return Path(file).parent if isinstance(file, str) else None


def answers(hub_id: str, file: str, repo_type: str | None = None) -> bool:
    """True if the hub responds to a single request. An HTTP error counts as a response."""
    try:
        get_session().head(hf_hub_url(hub_id, file, repo_type=repo_type), timeout=_TIMEOUT_SECONDS)
    except Exception:  # which HTTP library's errors these are depends on the client's version
        return False
    return True


@cache
def _cached_and_unreachable(hub_id: str) -> bool:
    name = next((name for name in _FIRST_FILES if isinstance(try_to_load_from_cache(hub_id, name), str)), None)
    if name is None or answers(hub_id, name):
        return False
    log.info(f"The Hugging Face hub does not answer, so the cached copy of {hub_id} is used.")
    return True
