"""How episodes are played."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_serializer, model_validator
from pydantic.json_schema import SkipJsonSchema

from etude.config.generator import KeylessUrl, UsersCode
from etude.config.reward import path_as_json
from etude.config.section import Section, default_kind, one_or_many


class NativeConfig(Section):
    kind: Literal["native"] = "native"
    """Samples in the trainer's own process."""
    cache_gb: float | None = Field(None, gt=0)
    """The most memory for keys and values while sampling. null: chosen for the device."""
    max_batch: int | None = Field(None, ge=1)
    """The most replies that are decoded together. null: 256, or 1,024 on a GPU of 40 GB or more."""


class VllmConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    kind: Literal["vllm"] = "vllm"
    """Samples from [vLLM servers](scaling.md#vllm)."""
    url: Annotated[tuple[KeylessUrl, ...], one_or_many] = Field(min_length=1)
    """Such as http://127.0.0.1:8000, or a list of them."""
    api_key_env: str = "VLLM_API_KEY"
    """The environment variable that holds the key, if the servers want one."""
    timeout: float = Field(1200, gt=0)
    """Seconds for a group's replies, or for loading weights."""
    retries: int = Field(15, ge=0)
    """After a failure that may pass. Pauses double from half a second to 30, so 15 outlast a five-minute restart."""
    concurrency: int = Field(64, ge=1, le=4096)
    """Groups that each process has in flight, for each server."""


class EnvConfig(UsersCode):
    path: Any
    """Your subclass of `etude.Env`, as `file.py:Class` or from Python; or `gymnasium` or `guessing`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keywords for its constructor."""
    val_size: int = Field(64, ge=0, le=10_000)
    """Held-out starts, where there is no data."""

    @model_validator(mode="before")
    @classmethod
    def _from_path_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict | EnvConfig) else {"path": value}


def _as_list(tools: Any) -> Any:
    return () if tools is None else [tools] if isinstance(tools, str) or callable(tools) else tools


class RolloutConfig(Section):
    group_size: int = Field(8, ge=1)
    """Replies to each prompt. Most algorithms compare them with each other, and so need two or more."""
    max_new_tokens: int = Field(256, ge=1)
    """A reply, or each turn of one, is cut off at this length."""
    temperature: float = Field(1.0, gt=0)
    """For training. Validation is greedy."""
    top_k: int | None = Field(None, ge=1)
    """Sample from only this many likeliest tokens."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from only the likeliest tokens that together hold this probability."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Sample from only the tokens whose probability is at least this share of the likeliest one's."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_many] = ()
    """Strings that end a reply, and stay in it."""
    max_logprob_gap: float = Field(0.5, gt=0)
    """The run stops if `sampler/logprob_gap` passes this. About 0.03 is normal in bfloat16."""
    tools: Annotated[tuple[str | SkipJsonSchema[Callable[..., Any]], ...], BeforeValidator(_as_list)] = ()
    """Typed functions that the model may call: `file.py:function`, `calculator` or, from Python, the function."""
    env: EnvConfig | None = None
    """What answers each turn that calls no tool."""
    max_turns: int = Field(4, ge=1)
    """Of the model's, in an episode with tools or an environment."""
    max_episode_tokens: int | None = Field(None, ge=2)
    """The most in such an episode's context, prompt included. null: what the model and the cache hold."""
    turn_timeout: float = Field(30, gt=0)
    """Seconds for a tool's call or an environment's step."""
    max_result_chars: int = Field(2000, ge=1)
    """A tool's result is cut at this length."""
    advance: Literal["together", "alone"] = "together"
    """`alone` lets an episode go on once its own tools have answered. It gives up exact resume."""
    max_lag: int = Field(0, ge=0, le=8)
    """This many later batches are [sampled beside the one that the update waits for](scaling.md#sampling-ahead)."""
    engine: Annotated[NativeConfig | VllmConfig, Field(discriminator="kind"), default_kind("native")] = NativeConfig()

    @property
    def has_turns(self) -> bool:
        return bool(self.tools or self.env)

    @property
    def most_actions(self) -> int:
        return self.max_new_tokens * (self.max_turns if self.has_turns else 1)

    @field_serializer("tools", when_used="json")
    def _write_tools(self, tools: tuple[Any, ...]) -> list[str]:
        return list(map(path_as_json, tools))
