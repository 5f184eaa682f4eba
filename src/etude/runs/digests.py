"""Hashes the user's code and rewards, so that a resume notices an edit. Moving a file changes no hash."""

import ast
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import dedent
from typing import Any

from etude.config.reward import RewardConfig
from etude.config.tree import Config
from etude.runs.opening import is_run, open_run
from etude.system.code_sources import own_source, sources_behind
from etude.system.hub import folder_of_model
from etude.system.removal import sha256_of
from etude.system.secrets import without_secrets

_SCORING_SETTINGS = {"weight", "kwargs"}
# These `kwargs` say how a judge is reached, or where a reward model runs. They decide no score.
_JUDGES_TRANSPORT = {"api_key", "api_key_env", "request_timeout", "retries"}
_MODELS_PLACEMENT = {"device", "batch_size"}
_SCRIPT_GUARD = "__name__ == '__main__'"
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "tokenizer*", "chat_template.*")


def code_digests(config: Config) -> dict[str, str]:
    """Maps the name of each Python file or object that the config uses, directly or not, to a hash of its source."""
    texts: dict[str, set[str]] = {}
    for name, text in (source for code in config.user_code for source in sources_behind(code)):
        texts.setdefault(name, set()).add(text)
    return {name: _digest(sorted(sources)) for name, sources in texts.items()}


def scoring_digest(config: Config) -> str:
    """Returns a hash of everything visible that decides a score. Comments, layout and secrets do not count.

    That is the rewards' code and settings, a reward model's files, and an environment whose rewards are used. The order
    of the rewards does not count either.
    """
    if config.algorithm.row_format:
        return _digest([])
    parts: list[Any] = [
        [_model_files(reward) or _unnamed(reward), _code(reward.path), _deciding(reward, _settings(reward))]
        for reward in config.reward
    ]
    if (env := config.rollout.env) and any(reward.path == "env" for reward in config.reward):
        parts.append([_code(env.path), without_secrets(env.model_dump(mode="json", include={"kwargs"}))])
    if config.rollout.agent:  # it may compute the reward
        parts.append(_code(config.rollout.agent))
    return _digest(sorted(map(_digest, parts)))


def has_same_reward(config: Config, origin: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """True if the config, whose origin is `origin`, scores as the run did when it wrote the `saved` origin."""
    if "scoring" in saved:
        return bool(saved["scoring"] == origin["scoring"])
    if "reward" not in saved or config.algorithm.row_format:
        return True
    # Format 1 first had a narrower hash, of each reward's own text and its settings with any secrets in them.
    before = [{key: entry[key] for key in _SCORING_SETTINGS} for entry in saved["config"]["reward"]]
    pairs = list(zip(config.reward, before, strict=False))
    if len(before) != len(config.reward) or any(
        _deciding(one, old) != _deciding(one, _settings(one)) for one, old in pairs
    ):
        return False
    definitions = [[_unnamed(one), _run_files(one) or own_source(one.path), settings] for one, settings in pairs]
    return bool(_digest(definitions) == saved["reward"])


def _unnamed(reward: RewardConfig) -> str:
    return reward.model_copy(update={"name": None}).label


def _settings(reward: RewardConfig) -> dict[str, Any]:
    return reward.model_dump(mode="json", include=_SCORING_SETTINGS)


def _deciding(reward: RewardConfig, settings: dict[str, Any]) -> Any:
    """Returns those of a reward's settings that can change a score."""
    idle = _JUDGES_TRANSPORT if reward.path == "judge" else _MODELS_PLACEMENT if reward.is_model else set()
    kwargs = {name: value for name, value in settings["kwargs"].items() if name not in idle}
    return without_secrets(settings | {"kwargs": kwargs})


def _code(code: Any) -> list[str]:
    def without_comments() -> Iterator[str]:
        for _, text in sources_behind(code):
            with suppress(SyntaxError, ValueError):  # a file may have been broken since it was loaded
                tree = ast.parse(dedent(text).encode("latin-1"))
                tree.body = [node for node in tree.body if not _runs_only_as_a_script(node)]
                text = ast.unparse(tree)
            yield text

    return sorted(without_comments())


def _runs_only_as_a_script(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == _SCRIPT_GUARD


def _run_files(reward: RewardConfig) -> dict[str, str] | None:
    if reward.is_model and is_run(run := Path(str(reward.path))):
        return open_run(run, str(reward.kwargs.get("checkpoint", "last")))[1].files
    return None


def _model_files(reward: RewardConfig) -> dict[str, str] | None:
    if (files := _run_files(reward)) or not reward.is_model or not (folder := folder_of_model(str(reward.path))):
        return files
    return {file.name: sha256_of(file) for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.is_file()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
