"""Falls back on the hub's cache at once when there is no network. Its client would retry each file for minutes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache

log = logging.getLogger("etude")

_FIRST_FILES = ("config.json", "adapter_config.json")
_PATIENCE = 10


@contextmanager
def from_cache_if_offline(path: str) -> Iterator[None]:
    if constants.HF_HUB_OFFLINE or Path(path).is_dir() or not _cached_and_out_of_reach(path):
        yield
        return
    try:
        with offline():
            yield
    except OSError:  # the copy lacks a file, so ask again next time: the network may be back
        _cached_and_out_of_reach.cache_clear()
        raise


@contextmanager
def offline() -> Iterator[None]:
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def answers(hub_id: str, file: str, repo_type: str | None = None) -> bool:
    """After one try. A refusal is an answer too."""
    try:
        get_session().head(hf_hub_url(hub_id, file, repo_type=repo_type), timeout=_PATIENCE)
    except Exception:  # which HTTP library's errors these are depends on the client's version
        return False
    return True


@cache
def _cached_and_out_of_reach(hub_id: str) -> bool:
    name = next((name for name in _FIRST_FILES if isinstance(try_to_load_from_cache(hub_id, name), str)), None)
    if name is None or answers(hub_id, name):
        return False
    log.info(f"The Hugging Face hub does not answer, so the cached copy of {hub_id} is used.")
    return True
