"""Defines the `rollout` settings, which say how episodes are sampled."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, InstanceOf, field_serializer, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from etude.config.generator import KeylessUrl, UsersCode
from etude.config.reward import path_as_json
from etude.config.section import Section, default_kind, one_or_many
from etude.system.secrets import Secret, as_written


class NativeConfig(Section):
    kind: Literal["native"] = "native"
    """Samples in the trainer's own process."""
    cache_gb: float | None = Field(None, gt=0)
    """The most memory for the KV cache while sampling, in GB. null: chosen for the device."""
    max_batch: int | None = Field(None, ge=1)
    """The most replies that are decoded together. null: 256, or 1,024 on a GPU of 40 GB or more."""
    merge_weights: bool | None = None
    """Whether to sample from a copy of the weights with the adapter merged in, which is faster. With false, the adapter
    is applied to the trainer's own frozen weights. null: true if [the copy fits](memory.md#one-copy-of-the-weights).
    """


def _as_urls(urls: Any) -> Any:
    return [urls] if isinstance(urls, str | Secret) else urls


class VllmConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    kind: Literal["vllm"] = "vllm"
    """Samples from [vLLM servers](scaling.md#vllm)."""
    url: Annotated[tuple[KeylessUrl, ...], BeforeValidator(_as_urls)]
    """The server's URL, such as http://127.0.0.1:8000, or a list of URLs."""
    api_key_env: str = "VLLM_API_KEY"
    """The name of the environment variable that holds the API key, if the servers need one."""
    timeout: float = Field(1200, gt=0)
    """The timeout for sampling one group's replies, or for loading weights, in seconds."""
    retries: int = Field(15, ge=0)
    """How many times a request is retried after a temporary failure. The pause doubles from 0.5 s up to 30 s, so 15
    retries outlast a five-minute restart.
    """
    concurrency: int = Field(64, ge=1, le=4096)
    """The number of groups that each training process has in flight on each server."""

    @field_validator("url")
    @classmethod
    def _check_urls(cls, urls: tuple[KeylessUrl, ...]) -> tuple[KeylessUrl, ...]:
        if not urls:  # pydantic's own check of the length would quote a refused URL, with its password
            raise ValueError("it must name at least one server")
        if any("?" in str(url) or "#" in str(url) for url in urls):
            raise ValueError("it must look like http://127.0.0.1:8000, with no query. Give a key through api_key_env")
        return urls


class EnvConfig(UsersCode):
    path: Any
    """The environment: your subclass of `etude.Env`, as `file.py:Class` or from Python, or the built-in `gymnasium` or
    `guessing`.
    """
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment's constructor."""
    val_size: int = Field(64, ge=0, le=10_000)
    """The number of held-out starting states to validate on, when the run has no data."""

    @model_validator(mode="before")
    @classmethod
    def _from_path_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict | EnvConfig) else {"path": value}


class McpConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    command: tuple[Any, ...] = ()
    """The command that starts the server, which then talks over its standard input and output."""
    env: dict[str, Any] = Field(default_factory=dict)
    """Environment variables for that command. Of your own, it gets only a few such as PATH and HOME."""
    url: Any = None
    """The URL of a running server, which talks over streamable HTTP."""
    headers: dict[str, Any] = Field(default_factory=dict)
    """Headers for the requests to that URL."""

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either a command, as a list of words, or a url")
        return self


@dataclass(frozen=True)
class McpTools:
    """Stands for an entry of `rollout.tools` that names an MCP server."""

    mcp: McpConfig


def _as_list(tools: Any) -> Any:
    given = () if tools is None else [tools] if isinstance(tools, str | dict) or callable(tools) else tools
    if not isinstance(given, list | tuple):
        return given
    return [_as_server(tool["mcp"]) if isinstance(tool, dict) and tool.keys() == {"mcp"} else tool for tool in given]


def _as_server(given: Any) -> McpTools:
    if isinstance(given, McpConfig):
        return McpTools(given)
    if not isinstance(given, dict) or not given.keys() <= McpConfig.model_fields.keys():
        raise ValueError("mcp takes a command and its env, or a url and its headers")
    is_one_text = isinstance(given.get("command"), str)
    return McpTools(McpConfig(**given | ({"command": shlex.split(given["command"])} if is_one_text else {})))


class RolloutConfig(Section):
    group_size: int = Field(8, ge=1)
    """The number of replies sampled for each prompt. Most algorithms compare them, and so need two or more."""
    max_new_tokens: int = Field(256, ge=1)
    """The most tokens in a reply, or in each turn of a multi-turn episode. A longer one is cut off."""
    thinking_budget: int | None = Field(None, ge=0)
    """A thought is [closed for the model](formats.md#a-thinking-budget) after this many tokens of a turn. The
    model then answers. 0 turns thinking off. null: no limit.
    """
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature for training. Validation is greedy."""
    top_k: int | None = Field(None, ge=1)
    """Samples only from this many of the most likely tokens. null: no limit."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Samples only from the most likely tokens whose probabilities add up to this."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Samples only from tokens whose probability is at least this fraction of the most likely token's."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_many] = ()
    """A reply ends at any of these strings, and includes it."""
    max_logprob_gap: float = Field(0.5, gt=0)
    """The run stops if `sampler/logprob_gap`, the gap between the sampler's and the trainer's log-probs, exceeds this.
    About 0.03 is normal in bfloat16.
    """
    tools: Annotated[
        tuple[str | SkipJsonSchema[InstanceOf[McpTools] | Callable[..., Any]] | dict[str, Any], ...],
        BeforeValidator(_as_list),
    ] = ()
    """[The tools](agents.md#tools) that the model may call: `calculator`, `python`, a function or a class as
    `file.py:name` or from Python, or `{mcp: {command: [...]}}` or `{mcp: {url: ...}}`. A JSON schema is shown to the
    model too, and a call to it is left for the reward.
    """
    env: EnvConfig | None = None
    """The environment, which responds to each turn that calls no tool."""
    agent: str | SkipJsonSchema[Callable[..., Any]] | None = None
    """[Your own agent](agents.md#your-own-agent), as `file.py:function` or from Python. It is called with a task and an
    OpenAI-compatible endpoint, and returns the reward or its answer.
    """
    max_turns: int = Field(4, ge=1)
    """The most turns that the model takes in an episode with tools, an environment or an agent."""
    max_episode_tokens: int | None = Field(None, ge=2)
    """The most tokens in a multi-turn episode's context, including the prompt. null: as many as the model and the KV
    cache hold.
    """
    turn_timeout: float = Field(30, gt=0)
    """The time limit for one tool call, one environment step, or an agent's work between two calls, in seconds."""
    max_result_chars: int = Field(2000, ge=1)
    """A tool's result is cut off after this many characters."""
    advance: Literal["together", "alone"] = "together"
    """When an episode starts its next turn. `together` waits for the other episodes. `alone` goes on as soon as its own
    tools have answered, which gives up exact resume.
    """
    max_lag: int = Field(0, ge=0, le=8)
    """The number of later batches that are [sampled alongside the one that the update waits
    for](scaling.md#sampling-ahead).
    """
    engine: Annotated[NativeConfig | VllmConfig, Field(discriminator="kind"), default_kind("native")] = NativeConfig()

    @model_validator(mode="after")
    def _budget_leaves_room(self) -> Self:
        if self.thinking_budget is not None and self.thinking_budget >= self.max_new_tokens:
            raise ValueError("thinking_budget must be below max_new_tokens, which counts the thought and the answer")
        return self

    @property
    def functions(self) -> tuple[str | Callable[..., Any] | McpTools, ...]:
        """The tools that Etude runs. The others are only JSON schemas."""
        return tuple(tool for tool in self.tools if not isinstance(tool, dict))

    @property
    def has_turns(self) -> bool:
        return bool(self.functions or self.env or self.agent)

    @property
    def most_actions(self) -> int:
        return self.max_new_tokens * (self.max_turns if self.has_turns else 1)

    @field_serializer("tools", when_used="json")
    def _write_tools(self, tools: tuple[Any, ...]) -> list[Any]:
        plain = ({"mcp": as_written(dict(tool.mcp))} if isinstance(tool, McpTools) else tool for tool in tools)
        return [tool if isinstance(tool, dict) else path_as_json(tool) for tool in plain]

    @field_serializer("agent", when_used="json")
    def _write_agent(self, agent: Any) -> str | None:
        return agent and path_as_json(agent)
