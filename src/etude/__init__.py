"""Reinforcement-learning post-training for language models.

Names are imported when first used, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude import objectives, rewards
    from etude.api.export import load
    from etude.api.generation import generate
    from etude.api.launch import train
    from etude.config.tree import Config
    from etude.data.generators.generator import TaskGenerator
    from etude.envs.base import Env, GymEnv
    from etude.errors import RunError, UserError
    from etude.model.base import Model
    from etude.optim.plateau import PlateauSchedule
    from etude.runs.callbacks import Callback
    from etude.types import Task

__all__ = [
    "Callback",
    "Config",
    "Env",
    "GymEnv",
    "Model",
    "PlateauSchedule",
    "RunError",
    "Task",
    "TaskGenerator",
    "UserError",
    "generate",
    "load",
    "objectives",
    "rewards",
    "train",
]

_HOMES = {
    "Callback": "runs.callbacks",
    "Config": "config.tree",
    "Env": "envs.base",
    "GymEnv": "envs.base",
    "Model": "model.base",
    "PlateauSchedule": "optim.plateau",
    "RunError": "errors",
    "Task": "types",
    "TaskGenerator": "data.generators.generator",
    "UserError": "errors",
    "generate": "api.generation",
    "load": "api.export",
    "train": "api.launch",
}


def __getattr__(name: str) -> Any:
    if name in ("objectives", "rewards"):
        return import_module(f"etude.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'etude' has no attribute {name!r}")
    return getattr(import_module(f"etude.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
