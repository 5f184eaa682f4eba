"""Defines the `data.generator` settings, for tasks that are generated instead of read from files."""

import inspect
from typing import Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from etude.config.reward import kwargs_as_json, path_as_json
from etude.config.section import Section
from etude.system.secrets import Secret, as_written, concealed


class _Generator(Section):
    share: float = Field(0.5, gt=0, le=1)
    """The fraction of each batch that is generated tasks, when `data.train_files` is set too."""


class WithHeldOut(_Generator):
    val_size: int = Field(128, ge=0, le=10_000)
    """The number of validation tasks to generate. They come from all levels, are never trained on, and are the same for
    every seed. Ignored if `data.val_files` is set.
    """


class Levelled(WithHeldOut):
    levels: int | None = Field(None, ge=1, le=1000)
    """The number of difficulty levels to use, starting from the easiest. null: all."""
    curriculum: Literal["adaptive", "uniform"] = "adaptive"
    """How levels are chosen. `adaptive` moves up and down with the solve rate. `uniform` draws them all equally."""
    start_level: int = Field(0, ge=0)
    """The level that the curriculum starts at. The easiest is 0."""
    raise_at: float = Field(0.7, gt=0, le=1)
    """The curriculum moves up a level when the solve rate reaches this."""
    lower_at: float = Field(0.1, ge=0, lt=1)
    """The curriculum moves down a level when the solve rate falls to this."""
    window: int = Field(8, ge=1)
    """The number of recent groups at the current level over which the solve rate is measured."""

    @model_validator(mode="after")
    def _rates_are_in_order(self) -> Self:
        if self.lower_at >= self.raise_at:
            raise ValueError("lower_at must be below raise_at")
        return self


class UsersCode(Section):
    path: Any
    """Your code, as `file.py:name`, `package.module:name` or, from Python, the object itself."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class's constructor, or for the function."""

    @field_validator("path")
    @classmethod
    def _names_code(cls, path: Any) -> Any:
        if not (callable(path) or hasattr(path, "generate") or (isinstance(path, str) and path)):
            raise ValueError("expected file.py:name")
        return path

    @field_serializer("path", when_used="json")
    def _write_path(self, path: Any) -> str:
        return path_as_json(path)

    @field_serializer("kwargs", when_used="json")
    def _write_kwargs(self, kwargs: dict[str, Any]) -> Any:
        return kwargs_as_json(kwargs)


class Pooled(_Generator):
    pool_size: int = Field(1024, ge=1)
    """The most generated tasks to keep. Those rolled out longest ago are dropped first, unless most of the pool has not
    been rolled out yet.
    """


class FamilyConfig(Levelled):
    kind: Literal["arithmetic", "word_problems", "sorting", "strings", "reviews", "long_arithmetic", "functions"]
    """Generates tasks from a built-in family. Use the reward `exact` for `strings`, a classifier for `reviews`,
    `code` for `functions`, and `math` for the others.
    """


class ShapesConfig(Levelled):
    kind: Literal["shapes"]
    """Generates images of red and blue circles, and asks how many there are of one colour."""
    pictures: int = Field(64, ge=1)
    """The number of different images at each level. Training cycles through them, because each new image costs a pass
    of the vision encoder.
    """


class GymConfig(Levelled):
    kind: Literal["reasoning_gym"]
    """Generates tasks from a data set of the reasoning-gym package."""
    name: str
    """The data set's name in reasoning-gym."""


class FunctionConfig(UsersCode, Levelled):
    kind: Literal["function"]
    """Generates tasks by calling your function `(level, rng) -> Task`."""
    levels: int = Field(ge=1, le=1000)
    """The number of difficulty levels that your function accepts."""


class CustomConfig(UsersCode, Pooled):
    kind: Literal["custom"]
    """Generates tasks with your `etude.TaskGenerator` subclass. `data.generator: file.py:Class` is short for this."""


def _keyless(url: object) -> str | Secret:
    """Checks a URL as it is written. One that begins with a variable is checked when it is used."""
    if isinstance(url, str | Secret):
        address = urlsplit(written := as_written(url))
        if "@" in address.netloc:
            raise ValueError("it must hold no login. Give the key through api_key_env")
        if written.startswith("${env:") or (address.scheme in ("http", "https") and address.hostname):
            return url
    raise ValueError("it must look like http://127.0.0.1:8000/v1")


KeylessUrl: TypeAlias = Annotated[
    str | Secret,
    PlainValidator(_keyless, json_schema_input_type=str),
    PlainSerializer(as_written, return_type=str, when_used="json"),
]
"""A server's URL with no login in it. It is a `Secret` if a part of it is one, so it must be revealed for use."""


class EndpointConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    url: KeylessUrl
    """The URL of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1."""
    model: str
    """The model's name on that server."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API key. null: `OPENAI_API_KEY` for OpenAI's own API, and no
    key for any other server.
    """
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields for each request, such as `{reasoning_effort: low}`."""
    request_timeout: float = Field(60.0, gt=0)
    """The timeout for each request, in seconds."""
    retries: int = Field(2, ge=0)
    """How many times a request is retried after a temporary failure."""

    @field_validator("extra_body")
    @classmethod
    def _conceal_extra_body(cls, fields: dict[str, Any]) -> Any:
        return concealed(fields, ("data", "generator", "endpoint", "extra_body"))

    @field_serializer("extra_body", when_used="json")
    def _write_extra_body(self, fields: dict[str, Any]) -> Any:
        return kwargs_as_json(fields)


class ProposerConfig(Pooled, WithHeldOut):
    kind: Literal["proposer"]
    """Has a model write new tasks during the run."""
    form: Literal["expressions", "variants"] = "expressions"
    """What the model writes: arithmetic `expressions`, whose answers are computed, or `variants`, which are rewritten
    rows of `data.train_files`.
    """
    label: Literal["inherit", "vote"] = "inherit"
    """How a variant gets its answer. With `inherit` it must keep its row's numbers, and keeps the answer. With `vote`
    it may change them, and gets the policy's most common answer.
    """
    votes: int = Field(8, ge=2)
    """The number of replies that vote on a variant's answer. More than half must agree."""
    prompts: int = Field(2, ge=1)
    """The number of requests for new tasks in each step. Each request gets `rollout.group_size` proposals."""
    examples: int = Field(3, ge=1)
    """The number of example expressions in each request. They are recent ones that the policy solved only sometimes."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The most tokens in one proposal. null: 16 for an expression and 256 for a variant, or the server's own limit with
    an `endpoint`, whose model may think first.
    """
    train: bool = True
    """Whether the policy is also trained on the proposals that it writes."""
    endpoint: EndpointConfig | None = None
    """A server whose model writes the proposals, and is not trained. null: the policy writes them."""


def in_full(value: Any) -> Any:
    """Expands the short forms of `data.generator`, a kind alone or the user's code alone, into a dictionary."""
    if value is None or isinstance(value, Section | list | bool | int | float):
        return value
    if not isinstance(value, dict):
        value = {"kind" if isinstance(value, str) else "path": value}
    if isinstance(kind := value.get("kind"), str) and (":" in kind or kind.endswith(".py")):
        value = {name: inner for name, inner in value.items() if name != "kind"} | {"path": kind}
    if "kind" in value:
        return value
    if "path" not in value:
        raise ValueError("give a kind, such as arithmetic, or your own class as file.py:Class")
    by_level = "levels" in value or (
        inspect.isfunction(value["path"]) and "rng" in inspect.signature(value["path"]).parameters
    )
    return {"kind": "function" if by_level else "custom"} | value


GeneratorConfig: TypeAlias = Annotated[
    FamilyConfig | ShapesConfig | GymConfig | FunctionConfig | CustomConfig | ProposerConfig,
    Field(discriminator="kind"),
    BeforeValidator(in_full),
]
