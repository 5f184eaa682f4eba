"""Defines what passes between the web server's thread and the engine's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from etude.rollout.endpoint.requests import ApiError, ChatRequest, CompletionRequest
from etude.types import Message


@dataclass(frozen=True)
class TokenLogprob:
    token: str
    logprob: float
    alternatives: Sequence[tuple[str, float]] = ()


@dataclass(frozen=True)
class Choice:
    """Holds one of a request's replies. Without a `finish_reason`, it is as much of the reply as is safe to show."""

    index: int
    message: Message
    finish_reason: str | None = None
    prompt_tokens: int = 0
    """This is 0 for all but the first reply to a prompt, so that the prompt is counted once."""
    completion_tokens: int = 0
    logprobs: Sequence[TokenLogprob] | None = None


Event: TypeAlias = Choice | ApiError


@dataclass(eq=False)
class Job:
    request: ChatRequest | CompletionRequest
    key: str
    send: Callable[[Event], None]
    """Passes an event to the client's handler. Any thread may call it."""
    abandoned: bool = False
    """True once nobody waits for the answer any more."""

    @property
    def choice_count(self) -> int:
        prompt = getattr(self.request, "prompt", "")
        prompts = len(prompt) if isinstance(prompt, list) and prompt and isinstance(prompt[0], str) else 1
        return prompts * (self.request.n or 1)
