"""Defines the `algorithm.teacher` settings, which name the model that a distillation learns from."""

import os
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from etude.config.generator import KeylessUrl
from etude.config.section import Section

_FOR_A_SERVER = ("model", "api_key_env", "request_timeout", "retries", "concurrency")


class TeacherConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    path: str | None = Field(None, min_length=1)
    """The teacher: a hub id, a model's folder, a run folder, or a PEFT adapter's folder. `teacher: PATH` is short for
    this.
    """
    checkpoint: str = "last"
    """Which checkpoint teaches, if `path` is a run: `last`, `best` or a step's number."""
    quantize: Literal["nf4", "int8"] | None = None
    """Holds the teacher's linear layers in this format, as `model.quantize` does the student's. Not for a run."""
    column: str | None = Field(None, min_length=1)
    """A column that only the teacher is shown, such as a worked solution. `a.b` names a nested field."""
    prompt: str = "Use this to reply, without mentioning it:\n{column}\n\n{prompt}"
    """With `column`, the last user message as the teacher sees it. `{column}` and `{prompt}` are filled in."""
    url: KeylessUrl | None = None
    """In place of `path`, the URL of a server that gives `prompt_logprobs` as vLLM does, such as
    http://127.0.0.1:8000/v1.
    """
    model: str | None = Field(None, min_length=1)
    """The teacher's name on that server."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the server's API key. null: no key is sent."""
    request_timeout: float = Field(120.0, gt=0)
    """The timeout for each request to the server, in seconds."""
    retries: int = Field(8, ge=0)
    """How many times a request is retried after a temporary failure. The pause doubles from 0.5 s up to 30 s."""
    concurrency: int = Field(32, ge=1, le=1024)
    """The number of requests that are in flight at once."""

    @model_validator(mode="before")
    @classmethod
    def _from_path_alone(cls, value: Any) -> Any:
        return {"path": os.fspath(value)} if isinstance(value, str | os.PathLike) else value

    @field_validator("path")
    @classmethod
    def _is_no_url(cls, path: str | None) -> str | None:
        if path and "://" in path:
            raise ValueError("a server is given as {url: ..., model: ...}")
        return path

    @model_validator(mode="after")
    def _everything_has_an_effect(self) -> Self:
        changed = {name for name, field in TeacherConfig.model_fields.items() if getattr(self, name) != field.default}
        if bool(self.path) == bool(self.url):
            raise ValueError("a teacher needs either a path, or a server's url and model")
        if self.url and not self.model:
            raise ValueError("a server needs the teacher's name on it. Set model")
        if self.url and "checkpoint" in changed:
            raise ValueError("checkpoint is for a run, and this teacher is a server. Remove it")
        if self.url and self.quantize:
            raise ValueError("quantize is for a model that Etude loads, and this teacher is a server. Remove it")
        if self.path and (idle := [name for name in _FOR_A_SERVER if name in changed]):
            raise ValueError(f"{idle[0]} is for a server, and this teacher has a path. Remove it")
        if "prompt" in changed and not self.column:
            raise ValueError("prompt shows the teacher a column. Name that in column")
        if missing := [place for place in ("{column}", "{prompt}") if place not in self.prompt]:
            raise ValueError(f"prompt must hold {missing[0]}")
        return self
