"""Defines the `reward` settings, which say how a reply is scored."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import to_jsonable_python

from etude.config.section import Section
from etude.system.secrets import as_written, concealed
from etude.system.user_code import name_of, named_file, qualified_name


class RewardConfig(Section):
    # Errors must not quote the input, because a refused setting may hold a secret.
    model_config = ConfigDict(hide_input_in_errors=True)

    path: str | SkipJsonSchema[Callable[..., Any]]
    """The reward: a built-in name, `file.py:function`, `file.py`, `package.module:function`, a reward model, or a
    callable.
    """
    name: str | None = Field(None, min_length=1)
    """The name that the reward is logged under. null: the name of the built-in, function or file."""
    weight: float = 1.0
    """The weight of this reward. An episode's reward is the weighted sum of all the rewards listed."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Extra keyword arguments for the function, or for the constructor of a class. `${env:NAME}` reads a
    [secret](runs.md#secrets) from the environment.
    """
    convention: Literal["auto", "etude", "verl", "easyr1", "trl", "swift"] = "auto"
    """The calling convention of the function. `auto` detects it from the signature."""
    timeout: float | None = Field(None, gt=0)
    """The time limit for one call, in seconds. null: 30, or 300 for an async function, plus 1 for each further reply in
    a batch.
    """
    concurrency: int | None = Field(None, ge=1, le=1024)
    """The number of calls that run at once. null: 1 for a plain function, which needs a process for each, and 32 for an
    async one.
    """
    in_process: bool = False
    """Whether to run the reward in the trainer's process, as one that holds a model or changes shared state needs. It
    then cannot be killed if it hangs.
    """
    as_messages: bool = False
    """Whether a TRL reward gets lists of messages even when the data's prompts are strings."""

    @property
    def file(self) -> Path | None:
        return named_file(self.path) if isinstance(self.path, str) else None

    @property
    def is_model(self) -> bool:
        """True if `path` names a reward model, by its hub id or folder."""
        return isinstance(self.path, str) and ("/" in self.path or os.sep in self.path) and not self.file

    @property
    def label(self) -> str:
        if self.name is not None:
            return self.name
        if self.is_model:
            return Path(str(self.path)).name
        if not isinstance(self.path, str):
            return name_of(self.path)
        if self.file is not None and self.path.endswith(".py"):
            return self.file.stem
        return self.path.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _from_path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) or callable(value) else value

    @field_validator("path", mode="before")
    @classmethod
    def _check_path(cls, value: Any) -> Any:
        if isinstance(value, Path):
            return str(value)
        if not callable(value) and not (isinstance(value, str) and value):
            raise ValueError("expected a built-in name such as math, or file.py:function")
        return value

    @field_serializer("path", when_used="json")
    def _write_path(self, path: str | Callable[..., Any]) -> str:
        return path_as_json(path)

    @field_serializer("kwargs", when_used="json")
    def _write_kwargs(self, kwargs: dict[str, Any]) -> Any:
        return kwargs_as_json(kwargs)


def path_as_json(path: object) -> str:
    return path if isinstance(path, str) else f"<callable {qualified_name(path)}>"


def kwargs_as_json(kwargs: dict[str, Any]) -> Any:
    plain = _sets_sorted(as_written(kwargs))
    written = to_jsonable_python(plain, fallback=lambda value: f"<object {qualified_name(value)}>")
    return as_written(concealed(written, ("object",)))  # the fields of a dataclass may hold secrets too


def _sets_sorted(value: Any) -> Any:
    """Sorts every set, because a set's order differs between processes and a resume would take that for a change."""
    if isinstance(value, dict):
        return {key: _sets_sorted(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_sets_sorted, value))
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path | Mapping | RewardConfig) or callable(value) else value


Rewards = Annotated[tuple[RewardConfig, ...], BeforeValidator(_as_list)]
