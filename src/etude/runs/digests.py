"""Hashes the user's code and rewards, so that a resume notices an edit. Moving a file changes no hash."""

import hashlib
import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.config.reward import RewardConfig
from etude.config.tree import Config
from etude.runs.opening import is_run, open_run
from etude.system.user_code import name_of, named_file


def code_digests(config: Config) -> dict[str, str]:
    """Maps the name of each Python file or object in the config to a hash of its source."""
    texts: dict[str, set[str]] = {}
    for name, text in filter(None, map(_source, config.user_code)):
        texts.setdefault(name, set()).add(text)
    return {name: _digest(sorted(sources)) for name, sources in texts.items()}


def reward_digest(config: Config) -> str:
    """Returns a hash of everything visible that decides a score: the rewards' code, weights and keywords."""
    return _digest([] if config.algorithm.row_format else list(map(_definition, config.reward)))


def _definition(reward: RewardConfig) -> list[Any]:
    source: Any = _source(reward.path)
    if reward.is_model and is_run(run := Path(str(reward.path))):
        source = open_run(run, str(reward.kwargs.get("checkpoint", "last")))[1].files
    named = reward.model_copy(update={"name": None}).label
    return [named, source, reward.model_dump(mode="json", include={"weight", "kwargs"})]


def _source(code: Any) -> tuple[str, str] | None:
    with suppress(Exception):  # a function typed at a prompt has no source, and a file may have changed
        if getattr(code, "__name__", None) == "<lambda>":  # a lambda's source would be its whole line
            compiled = code.__code__
            constants = [value for value in compiled.co_consts if isinstance(value, str | int | float)]
            return name_of(code), repr((compiled.co_code, compiled.co_names, constants))
        if not isinstance(code, str):
            defined = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
            return name_of(code), inspect.getsource(defined)
        if file := named_file(code):
            return file.name, file.read_bytes().decode("latin-1")
    return None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
