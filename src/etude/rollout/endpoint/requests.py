"""Defines the requests that the endpoint takes, with their limits, and the errors that it gives."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MOST_BODY_BYTES = 32 * 1024 * 1024
MOST_MESSAGES, MOST_CHOICES, MOST_TOOLS, MOST_IMAGES = 4096, 64, 256, 32


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


def _as_stops(given: Any) -> Any:
    return (
        ()
        if given is None
        else (given,)
        if isinstance(given, str)
        else tuple(given)
        if isinstance(given, list)
        else given
    )


class ApiError(Exception):
    """Raised for a request that cannot be answered. The client gets it in the protocol's own form."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    stop: Annotated[tuple[_Stop, ...], BeforeValidator(_as_stops), Field(max_length=16)] = ()
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each log-prob, or None if no log-probs are wanted."""
        raise NotImplementedError

    def unsupported(self) -> list[str]:
        """Returns the fields that would change what is sampled, and that the engine cannot honour."""
        idle = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "best_of": 1, "echo": False}
        idle_too: dict[str, Any] = {
            "logit_bias": {},
            "response_format": {"type": "text"},
            "suffix": "",
            "functions": [],
        }
        given = self.model_extra or {}
        return [name for name, value in (idle | idle_too).items() if given.get(name) not in (None, value)]


class ChatRequest(_Request):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None

    def unsupported(self) -> list[str]:
        forces_a_call = self.tool_choice not in (None, "auto", "none")
        return super().unsupported() + ["tool_choice"] * forces_a_call


class CompletionRequest(_Request):
    prompt: str | list[int] | Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs
