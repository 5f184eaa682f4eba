"""Tells a change that a run can go on with from one that would make it another run."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.config.data import CHAT_TEMPLATE_MODES
from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import UserError
from etude.runs.folder import STARTING_RUN
from etude.runs.opening import is_run, lineage, names_moved_model, open_run
from etude.user_code import named_file

# A key, or a section with all its keys.
_DEFINING = (
    *("model.dtype", "tuner", "algorithm.kind", "optim.schedule.kind", "run.seed"),
    *(f"data.generator.{key}" for key in ("kind", "name", "form", "levels", "val_size")),
    *("algorithm.critic.kind", "algorithm.critic.rank"),
    *("data.shuffle", "data.min_pixels", "data.max_pixels"),
)
# Chosen once for the machine. Batch shapes change rounding, so choosing again could end exactness.
_CHOSEN_ONCE = {"model.dtype": "auto", "rollout.engine.cache_gb": None, "optim.micro_batch_tokens": None}
_FINGERPRINTS = {
    "data": "The content of the tasks (data.train_files, data.val_files, or how they are read and rendered) has",
    "rendering": "How tasks are rendered (a template, the system prompt, or the limits that cut them short) has",
    "weights": "The weights at model.path or model.adapter have",
}
_REMEDY = "That would be a different run. Undo the change, or choose another run.dir."


def continued(config: Config, saved: Mapping[str, Any]) -> Config:
    """`config` with the earlier choices for the machine. `saved` is the run's dumped config."""
    before, now = _flat(saved), _flat(config.model_dump(mode="json"))
    chosen = {key: before[key] for key, unset in _CHOSEN_ONCE.items() if key in before and now.get(key, 0) == unset}
    # A model may move, since its fingerprint tells. A starting run is read from its copy, which would hide a change.
    has_copy = config.run.dir and (Path(config.run.dir) / STARTING_RUN).exists()
    if has_copy and os.path.abspath(config.model.path) == before["model.path"]:  # noqa: PTH100
        chosen["model.path"] = before["model.path"]  # once that run is deleted, its path is not made absolute
    if has_copy and now["data.chat_template"] in ("auto", "on") and _inherited(config, before["data.chat_template"]):
        chosen["data.chat_template"] = before["data.chat_template"]
    changes, fixed_path = _changes(before, now | chosen), has_copy and not names_moved_model(config)
    defining = tuple(f"{key}." for key in (*_DEFINING, *(["model.path"] if fixed_path else [])))
    if refused := [text for key, text in changes.items() if f"{key}.".startswith(defining)]:
        raise UserError(f"{config.run.dir} holds a run with other settings: {'; '.join(refused)}. {_REMEDY}")
    return replace(config, chosen)


def code_digests(config: Config) -> dict[str, str]:
    """Digests of the Python files and reward-model runs that the config names, by names that outlast a move."""
    files = (named_file(path) for path in config.user_code if isinstance(path, str))
    contents = [(file.name, file.read_bytes()) for file in sorted(set(filter(None, files))) if file.is_file()]
    for reward in config.reward:
        if reward.is_model and not config.algorithm.reads and is_run(run := Path(str(reward.path))):
            checkpoint = open_run(run, str(reward.kwargs.get("checkpoint", "last")))[1]
            contents.append((f"the reward model {run.name}", json.dumps(checkpoint.files).encode()))
    digests: dict[str, str] = {}
    for name, content in contents:
        digests[name] = hashlib.sha256(digests.get(name, "").encode() + content).hexdigest()
    return digests


def all_changes(config: Config, origin: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    """Of settings and of code, between the `saved` origin and this one."""
    before = saved.get("code", {})
    edited = [f"{name} has changed" for name, now in origin["code"].items() if before.get(name, now) != now]
    return "; ".join(filter(None, [_changed_settings(config, saved["config"]), *edited]))


def check_fingerprint(name: str, fingerprint: str, config: Config, origin: Mapping[str, Any]) -> None:
    if origin.get(name, fingerprint) != fingerprint:  # format 1 need not hold that of the rendering
        model = _changed_settings(config, origin["config"], "model.path")  # another tokenizer changes the data's too
        raise UserError(f"{_FINGERPRINTS[name]} changed since this run began{model and f' ({model})'}. {_REMEDY}")


def _inherited(config: Config, template: str) -> bool:
    return template not in CHAT_TEMPLATE_MODES and lineage(config)[1].data.chat_template == template


def _changed_settings(config: Config, saved: Mapping[str, Any], within: str = "") -> str:
    changes = _changes(_flat(saved), _flat(config.model_dump(mode="json")))
    return "; ".join(text for key, text in changes.items() if key.startswith(within) and key != "run.dir")


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A key on one side only belongs to another kind, whose change is listed, or to a later release."""
    return {
        key: f"{key} was {before[key]}, and is now {now[key]}" for key in now if before.get(key, now[key]) != now[key]
    }


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = prefix + name
        if key == "data.generator":
            flat |= _flat(value or {"kind": None}, f"{key}.")
        elif isinstance(value, dict) and not key.endswith("kwargs"):
            flat |= _flat(value, f"{key}.")
        else:
            flat[key] = value
    return flat
