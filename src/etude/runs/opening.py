"""Opens a run folder to use its model. Nothing is written, so the run may still be going."""

import os
from collections.abc import Sequence
from pathlib import Path

from etude.config.loading import load_config, replace
from etude.config.tree import Config
from etude.errors import UserError
from etude.runs.checkpoints import Checkpoint, Checkpoints

_SETTINGS_FOR_USE = ("model.", "data.", "rollout.", "reward.", "reward=", "run.seed=")


def is_run(path: str | Path) -> bool:
    files = (Path(path) / name for name in ("config.yaml", "status.json"))
    return all(map(os.path.isfile, files))  # unlike pathlib, it takes a name too long for the system as absent


def open_run(path: Path, which: str = "last", overrides: Sequence[str] = ()) -> tuple[Config, Checkpoint]:
    """`which` is `last`, `best` or a step's number. The config is the one that trained that checkpoint."""
    if not is_run(path):
        raise UserError(f"{path} is not a run folder: it has no config.yaml and status.json.")
    checkpoint = Checkpoints(path / "checkpoints", load_config(path).run).choose(which)
    config = load_config(checkpoint.origin["config"], ["model.device=auto", *_checked(overrides)], needs_tasks=False)
    return replace(config, {"optim.schedule": "constant", "run.early_stop_patience": None}), checkpoint


def open_model_or_run(name: str, which: str | None, overrides: Sequence[str]) -> tuple[Config, Checkpoint | None]:
    path = Path(name).expanduser()
    if is_run(path):
        return open_run(path, which or "last", overrides)
    if which is not None:
        raise UserError(f"--checkpoint is for a run folder, and {name} is not one.")
    config = load_config({"model": {"path": name}}, _checked(overrides), needs_tasks=False)
    return config, None


def first_model(path: str) -> str:
    """Where the tokenizer and the architecture are: a run folder leads back to the model that it started from."""
    return first_model(open_run(Path(path))[0].model.path) if is_run(path) else path


def _checked(overrides: Sequence[str]) -> Sequence[str]:
    for text in overrides:
        if "=" in text and not text.startswith(_SETTINGS_FOR_USE):
            raise UserError(
                f"{text.partition('=')[0]} has no effect here. Use the model, data, rollout or reward keys."
            )
    return overrides
