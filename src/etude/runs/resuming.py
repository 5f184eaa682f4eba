"""Decides which changes a run can resume with, and which would make it a different run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.config.data import CHAT_TEMPLATE_MODES, DataConfig
from etude.config.loading import replace
from etude.config.paths import STARTING_RUN
from etude.config.tree import Config
from etude.errors import UserError
from etude.runs.opening import lineage, names_moved_model
from etude.system.secrets import without_secrets

# These may not change on a resume. Each is a key, or a section with all its keys.
_DEFINING = (
    *("model.dtype", "model.quantize", "tuner", "algorithm.kind", "optim.optimizer", "optim.schedule.kind", "run.seed"),
    *(f"data.generator.{key}" for key in ("kind", "name", "form", "levels", "val_size")),
    *("algorithm.critic.kind", "algorithm.critic.rank"),
    *("data.shuffle", "data.min_pixels", "data.max_pixels"),
)
# These are chosen for the machine at the first start, and kept. Batch shapes change rounding, so choosing again could
# make a resume inexact.
_CHOSEN_ONCE = {
    "model.dtype": "auto",
    "optim.lr": None,  # a run that had a constant rate keeps it
    "run.keep_last": None,  # not for exactness, but so that leaving it out of a command deletes nothing
    **dict.fromkeys(("rollout.engine.cache_gb", "rollout.engine.max_batch", "rollout.engine.merge_weights")),
    **dict.fromkeys(("optim.micro_batch_tokens", "optim.activation_checkpointing", "optim.offload_activations")),
}
# A run that began before there were these settings trained as these values do.
_IMPLIED: dict[str, Any] = {
    **{"model.quantize": None, "rollout.engine.merge_weights": True},
    **{"optim.optimizer": "adamw", "optim.offload_activations": False},
}
# A run that began before there were these settings read its rows as these values do.
_AS_IT_WAS = {"data.val_overlap": "keep", "data.decimal": "point"}
_FINGERPRINTS = {
    "data": "The content of the tasks (data.train_files, data.val_files, or how they are read and rendered) has",
    "rendering": "How tasks are rendered (a template, the system prompt, or the limits that cut them short) has",
    "weights": "The weights at model.path or model.adapter have",
    "teacher": "The teacher's weights (algorithm.teacher, or which of its checkpoints is meant) have",
}


def continued(config: Config, saved: Mapping[str, Any]) -> Config:
    """Returns `config` with the automatic settings that the run chose earlier, given its `saved` config.

    Raises `UserError` if a setting that defines the run has changed.
    """
    before, now = _IMPLIED | _flat(saved), _flat(config.model_dump(mode="json"))
    chosen = {key: before[key] for key, unset in _CHOSEN_ONCE.items() if key in before and now.get(key, 0) == unset}
    # A model may move, since its fingerprint shows a change. A starting run may not: it is read from this run's copy,
    # which would hide a change.
    has_copy = config.run.dir and (Path(config.run.dir) / STARTING_RUN).exists()
    if has_copy and os.path.abspath(config.model.path) == before["model.path"]:  # noqa: PTH100
        chosen["model.path"] = before["model.path"]  # a deleted run's path is no longer made absolute
    if has_copy and now["data.chat_template"] == "auto" and _inherited(config, before["data.chat_template"]):
        chosen["data.chat_template"] = before["data.chat_template"]
    if now.get("tuner.experts") and not before.get("tuner.experts"):  # a run keeps the weights that it trains
        chosen["tuner.experts"] = False
    changes, fixed_path = _changes(before, now | chosen), has_copy and not names_moved_model(config)
    defining = tuple(f"{key}." for key in (*_DEFINING, *(["model.path"] if fixed_path else [])))
    if refused := [text for key, text in changes.items() if f"{key}.".startswith(defining)]:
        raise UserError(f"{config.run.dir} holds a run with other settings: {'; '.join(refused)}. {_remedy(config)}")
    chosen |= {key: value for key, value in _AS_IT_WAS.items() if key not in before}
    chosen |= {
        key: value for key, value in _AS_IT_WAS.items() if before.get(key) == value and now[key] == _default(key)
    }
    return replace(config, chosen)


def all_changes(config: Config, origin: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    """Describes the settings and the code that differ between the `saved` origin and this one."""
    before = saved.get("code", {})
    edited = [f"{name} has changed" for name, now in origin["code"].items() if before.get(name, now) != now]
    return "; ".join(filter(None, [_changed_settings(config, saved["config"]), *edited]))


def check_fingerprint(name: str, fingerprint: str, config: Config, origin: Mapping[str, Any]) -> None:
    if origin.get(name, fingerprint) != fingerprint:  # a format 1 checkpoint may lack the rendering's fingerprint
        # Name a changed model too, since another tokenizer also changes the data's fingerprint.
        model = _changed_settings(config, origin["config"], "model.path")
        files = " To name a folder's files, write data@test or data@all." * (name == "data" and _reads_a_folder(config))
        raise UserError(
            f"{_FINGERPRINTS[name]} changed since this run began{model and f' ({model})'}. {_remedy(config)}{files}"
        )


def _reads_a_folder(config: Config) -> bool:
    return any(Path(file.path).is_dir() for file in (*config.data.train_files, *config.data.val_files))


def _default(key: str) -> Any:
    return DataConfig.model_fields[key.removeprefix("data.")].default


def _remedy(config: Config) -> str:
    return (
        "That would be a different run. Undo the change, or choose another run.dir, "
        f"with model.path={config.run.dir} if it is to start from what this one has learned."
    )


def _inherited(config: Config, template: str) -> bool:
    return template not in CHAT_TEMPLATE_MODES and lineage(config)[1].data.chat_template == template


def _changed_settings(config: Config, saved: Mapping[str, Any], within: str = "") -> str:
    changes = _changes(_flat(saved), _flat(config.model_dump(mode="json")))
    return "; ".join(text for key, text in changes.items() if key.startswith(within) and key != "run.dir")


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Maps each changed key to a description of the change.

    A key on only one side is ignored: it belongs to a later release, or to another `kind`, whose change is already
    listed.
    """
    changes: dict[str, str] = {}
    for key, new in now.items():
        if (old := before.get(key, new)) == new:
            continue
        if key in ("reward", "data.train_files", "data.val_files"):
            if len(old) == len(new):
                entries = ({f"{key}.{place}": entry for place, entry in enumerate(listed)} for listed in (old, new))
                changes |= _changes(*map(_flat, entries))
                continue
            old, new = ([entry["path"] for entry in listed] for listed in (old, new))
        changes[key] = f"{key} was {old}, and is now {new}"
    return changes


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = prefix + name
        if key == "data.generator":
            flat |= _flat(value or {"kind": None}, f"{key}.")
        elif isinstance(value, dict) and not key.endswith("kwargs"):
            flat |= _flat(value, f"{key}.")
        else:
            flat[key] = without_secrets(value) if name in ("kwargs", "url") else value
    return flat
