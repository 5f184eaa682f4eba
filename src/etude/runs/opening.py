"""Opens a run folder to use its model. Nothing is written, so the run may still be going."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.config.data import CHAT_TEMPLATE_MODES
from etude.config.loading import as_tree, load_config, replace, where_it_lies
from etude.config.paths import STARTING_RUN
from etude.config.tree import Config
from etude.errors import UserError
from etude.runs.checkpoints import Checkpoint, Checkpoints
from etude.runs.files import append
from etude.system.removal import RECORD

log = logging.getLogger("etude")

_STARTED_FROM = ".etude-runs"
MARKS = ("config.yaml", "status.json")
_IN_THIS_PROCESS = (
    "model.device=auto",
    "rollout.engine.kind=native",
    "rollout.engine.merge_weights=null",
    "rollout.max_lag=0",
    "run.shard=false",
    "run.processes=1",
)
_SETTINGS_FOR_USE = ("model.", "data.", "rollout.", "reward.", "reward=", "run.seed=")


def is_run(path: str | Path) -> bool:
    files = (Path(path) / name for name in MARKS)
    return all(map(os.path.isfile, files))  # unlike pathlib, this treats an overlong name as a missing file


def open_run(path: Path, which: str = "last", overrides: Sequence[str] = ()) -> tuple[Config, Checkpoint]:
    """Returns a run's checkpoint and the config that trained it. `which` is `last`, `best` or a step's number."""
    _refuse_a_checkpoint(path)
    if not is_run(path):
        raise UserError(f"{path} is not a run folder: it has no config.yaml and status.json.")
    checkpoint = Checkpoints(path / "checkpoints", load_config(path).run).choose(which)
    saved = where_it_lies(checkpoint.origin["config"], path)
    config = load_config(saved, [*_IN_THIS_PROCESS, *_checked(overrides)], needs_tasks=False)
    _check_same_quantization(path, saved["model"].get("quantize"), config)
    in_use = {"run.dir": str(path.absolute()), "optim.schedule": "constant", "run.early_stop_patience": None}
    if hasattr(config.tuner, "experts"):  # a run from before there was this setting left the experts as they are
        config = replace(config, {"tuner.experts": saved["tuner"].get("experts", False)})
    return replace(config, in_use), checkpoint


def open_model_or_run(name: str, which: str | None, overrides: Sequence[str]) -> tuple[Config, Checkpoint | None]:
    path = Path(name).expanduser()
    if is_run(path):
        return open_run(path, which or "last", overrides)
    _refuse_a_checkpoint(path)
    if which is not None:
        raise UserError(f"--checkpoint is for a run folder, and {name} is not one.")
    config = load_config({"model": {"path": name}}, _checked(overrides), needs_tasks=False)
    return config, None


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Returns an opened config with some keys replaced. `settings` is a part of a config's tree."""
    tree = as_tree(config)
    for name, given in as_tree(settings).items():
        is_section = isinstance(given, dict) and isinstance(tree.get(name), dict)
        _checked([f"{name}.{key}=" for key in given] if is_section else [f"{name}="])
        tree[name] = tree[name] | given if is_section else given
    if "reward" not in settings and tree["rollout"].get("env") and not config.rollout.env:
        del tree["reward"]  # an environment brings its own
    changed = load_config(tree, needs_tasks=False)
    _checked([f"rollout.engine={changed.rollout.engine.kind}"])
    if config.run.dir:
        _check_same_quantization(Path(config.run.dir), config.model.quantize, changed)
    return changed


def refuse_a_reward_model(config: Config) -> None:
    if config.algorithm.kind == "reward_model":
        raise UserError(
            f"{config.run.dir} is a reward model, which scores replies and writes none. "
            f"Use it as reward={config.run.dir}. Its own accuracy is val/accuracy in its metrics.jsonl."
        )


def starting_run(config: Config) -> Path | None:
    """Returns the folder of the run that this one starts from, if any, preferring this run's own copy of it."""
    places = [Path(config.run.dir) / STARTING_RUN] if config.run.dir else []
    return next(filter(is_run, [*places, Path(config.model.path)]), None)


def open_starting_run(config: Config, overrides: Sequence[str] = ()) -> tuple[Config, Checkpoint] | None:
    if (run := starting_run(config)) is None:
        return None
    earlier, checkpoint = open_run(run, overrides=overrides)
    if names_moved_model(config):
        earlier = replace(earlier, {"model.path": config.model.path})
    return earlier, checkpoint


def names_moved_model(config: Config) -> bool:
    """True if the base model of a chain of runs has moved, and `model.path` gives its new place."""
    if not (run := starting_run(config)) or not os.path.isfile(Path(config.model.path, "config.json")):  # noqa: PTH113
        return False
    root = Path(lineage(open_run(run)[0])[-1].model.path)
    return root.is_absolute() and not root.exists()


def inherited_settings(config: Config) -> dict[str, str]:
    """Returns the settings inherited from the starting run: its chat template file, which its export would keep."""
    if (opened := open_starting_run(config)) is None:
        return {}
    earlier, inherited = opened[0].data, {}
    if config.data.chat_template == "auto" and earlier.chat_template not in CHAT_TEMPLATE_MODES:
        log.info(
            f"data.chat_template is {earlier.chat_template}, as in the run that this one starts from. "
            "For the model's own, set it to on."
        )
        inherited["data.chat_template"] = earlier.chat_template
    for key in ("system_prompt", "format_prompt", "chat_template_kwargs"):
        if getattr(earlier, key) and not getattr(config.data, key):
            log.warning(f"The run that this one starts from was trained with a data.{key}, and this one has none.")
    return inherited


def mark_as_started_from(config: Config) -> None:
    """Notes in each export that the run starts from that it does, so that no later export replaces its files."""
    assert config.run.dir is not None
    for folder in (Path(path) for one in lineage(config) for path in (one.model.path, one.model.adapter) if path):
        if (folder / RECORD).is_file():
            with suppress(OSError, ValueError):  # it may be read-only, or on another drive
                if (entry := os.path.relpath(Path(config.run.dir).resolve(), folder.resolve())) not in _marks(folder):
                    append(folder / _STARTED_FROM, f"{entry}\n")


def runs_started_from(folder: Path) -> list[Path]:
    """Returns the runs that were marked as starting from an export, and that still need it."""

    def needs_it(run: Path) -> bool:
        with suppress(UserError):
            paths = [path for one in lineage(load_config(run)) for path in (one.model.path, one.model.adapter) if path]
            return any(Path(path).resolve() == folder.resolve() for path in paths)
        return True

    runs = {(folder / entry).resolve() for entry in _marks(folder)}
    return sorted(run for run in runs if is_run(run) and needs_it(run))


def _marks(folder: Path) -> list[str]:
    file = folder / _STARTED_FROM
    return file.read_text(encoding="utf-8").splitlines() if file.is_file() else []


def lineage(config: Config) -> list[Config]:
    """Returns this config, then that of each run that it descends from. The last one names the base model."""
    opened = open_starting_run(config)
    return [config, *(lineage(opened[0]) if opened else [])]


def _refuse_a_checkpoint(path: Path) -> None:
    run, step = path.absolute().parent.parent, path.name.removeprefix("step-")
    if step.isdecimal() and is_run(run):
        raise UserError(f"{path} is a checkpoint. Name its run instead: {run} --checkpoint {int(step)}")


def _check_same_quantization(run: Path, trained_with: str | None, config: Config) -> None:
    if config.model.quantize != trained_with:
        raise UserError(
            f"model.quantize: {run} was trained with {trained_with or 'null'}, and what it learned belongs to those "
            f"weights. Remove this setting, or give it to the folder that `etude export {run} FOLDER` writes."
        )


def _checked(overrides: Sequence[str]) -> Sequence[str]:
    for text in overrides:
        if text.startswith(("rollout.engine=", "rollout.engine.")) and "vllm" in text:
            raise UserError("rollout.engine: vLLM is used only for training. Remove this setting.")
        if "=" in text and not text.startswith(_SETTINGS_FOR_USE):
            raise UserError(
                f"{text.partition('=')[0]} has no effect here. Use the model, data, rollout or reward keys."
            )
    return overrides
