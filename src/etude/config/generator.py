"""Tasks that are made, not read."""

import inspect
from typing import Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from etude.config.reward import kwargs_as_json, path_as_json
from etude.config.section import Section


class _Generator(Section):
    share: float = Field(0.5, gt=0, le=1)
    """Of each batch, where there are `data.train_files` too."""


class WithHeldOut(_Generator):
    val_size: int = Field(128, ge=0, le=10_000)
    """Held-out tasks from all levels, never trained on and the same for every seed. Unused with `data.val_files`."""


class Levelled(WithHeldOut):
    levels: int | None = Field(None, ge=1, le=1000)
    """How many of the levels are used, from the easiest on. null: all."""
    curriculum: Literal["adaptive", "uniform"] = "adaptive"
    """`adaptive` follows the solve rate up and down. `uniform` draws from every level alike."""
    start_level: int = Field(0, ge=0)
    """Levels count from 0."""
    raise_at: float = Field(0.7, gt=0, le=1)
    """The solve rate at which the level goes up."""
    lower_at: float = Field(0.1, ge=0, lt=1)
    """The solve rate at which it goes down."""
    window: int = Field(8, ge=1)
    """The latest groups at the level, over which that rate is measured."""

    @model_validator(mode="after")
    def _rates_are_in_order(self) -> Self:
        if self.lower_at >= self.raise_at:
            raise ValueError("lower_at must be below raise_at")
        return self


class UsersCode(Section):
    path: Any
    """`file.py:name`, `package.module:name` or, from Python, the object itself."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the class's constructor, or for the function."""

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
    """The most made tasks that are kept. Those played longest ago go first, unless most are still unplayed."""


class FamilyConfig(Levelled):
    kind: Literal["arithmetic", "word_problems", "sorting", "strings", "reviews", "long_arithmetic"]
    """A built-in family. Grade `strings` with `exact`, `reviews` with a classifier, and the others with `math`."""


class ShapesConfig(Levelled):
    kind: Literal["shapes"]
    """Pictures of red and blue circles, to be counted by colour."""
    pictures: int = Field(64, ge=1)
    """Training goes round this many at each level, as each new one costs a pass of the vision tower."""


class GymConfig(Levelled):
    kind: Literal["reasoning_gym"]
    """A family of the package reasoning-gym."""
    name: str
    """Its name there."""


class FunctionConfig(UsersCode, Levelled):
    kind: Literal["function"]
    """Your function `(level, rng) -> Task`."""
    levels: int = Field(ge=1, le=1000)
    """How many levels it has."""


class CustomConfig(UsersCode, Pooled):
    kind: Literal["custom"]
    """Your subclass of `etude.TaskGenerator`. `data.generator: file.py:Class` is short for this."""


def _keyless(url: str) -> str:
    if "@" in urlsplit(url).netloc:
        raise ValueError("the config is saved with the run, so give the key through api_key_env")
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ValueError("it must look like http://127.0.0.1:8000/v1")
    return url


KeylessUrl: TypeAlias = Annotated[str, AfterValidator(_keyless)]


class EndpointConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    url: KeylessUrl
    """Of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1."""
    model: str
    """The name that the server knows it by."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key."""
    request_timeout: float = Field(60.0, gt=0)
    """Seconds."""
    retries: int = Field(2, ge=0)
    """After a failure that may pass."""


class ProposerConfig(Pooled, WithHeldOut):
    kind: Literal["proposer"]
    """A model writes the tasks."""
    form: Literal["expressions", "variants"] = "expressions"
    """`expressions`: arithmetic, whose answer is computed. `variants`: rewritten rows of `data.train_files`."""
    label: Literal["inherit", "vote"] = "inherit"
    """A variant keeps its row's numbers and answer, or may change them and gets the policy's commonest answer."""
    votes: int = Field(8, ge=2)
    """Replies that vote. More than half must agree."""
    prompts: int = Field(2, ge=1)
    """Requests for a task in each step. Each gets `rollout.group_size` proposals."""
    examples: int = Field(3, ge=1)
    """Recent expressions near the model's limit that each request shows."""
    max_new_tokens: int | None = Field(None, ge=1)
    """Of a proposal. null: 16 for an expression, and 256 for a variant."""
    train: bool = True
    """Whether the policy learns from its own proposals too."""
    endpoint: EndpointConfig | None = None
    """Another model to propose, which is not trained. null: the policy."""


def in_full(value: Any) -> Any:
    """Opens the short forms: a kind alone, or the user's code alone."""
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
