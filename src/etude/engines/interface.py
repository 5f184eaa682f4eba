"""What every engine takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from etude.errors import UserError
from etude.images.image_ref import ImageRef
from etude.model.backend import explaining_out_of_memory
from etude.model.policy import Policy
from etude.types import StopReason, Trajectory

SAMPLING_OUT_OF_MEMORY = ("sampling", "Lower rollout.engine.cache_gb or rollout.engine.max_batch.")

FORCED = 1.0
"""This impossible log-prob marks a token that was written for the model, and so is none of its actions."""


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 1.0
    """The sampling temperature, at which 0 means greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    min_p: float = 0.0

    @property
    def cuts(self) -> bool:
        """Whether top-k, top-p or min-p keeps some tokens from being drawn."""
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1 or self.min_p > 0)


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    seeds: tuple[int, ...]
    """A seed for each sample wanted. A sample's draws depend on its seed alone, and not on its batch."""
    sampling: SamplingParams
    watch: Callable[[tuple[int, ...]], None] | None = None
    """A callback that gets a sample's tokens each time that the sample grows without finishing."""
    images: tuple[ImageRef, ...] = ()
    """The images that the prompt's placeholder tokens stand for."""
    keep: bool = False
    """True if another turn may follow. Each sample's cache is then kept until it is continued or released."""
    continues: tuple[int, int] | None = None
    """The handle and sample of the turn before. Its cache is used if this prompt begins with its tokens."""
    resumes: tuple["Completion", ...] = ()
    """If not empty, one interrupted reply for each seed. Each sample goes on from its reply's last token."""


@dataclass(frozen=True)
class Completion:
    handle: int
    sample: int
    tokens: tuple[int, ...]
    """The reply's tokens, including the one that stopped it, if one did."""
    logprobs: tuple[float, ...]
    """Each token's log-prob at the sampling temperature (1 if greedy), before any top-k, top-p or min-p cut."""
    entropy: float
    """The sum of the entropies of the distributions that `logprobs` are from."""
    stop: StopReason | None
    """None if the reply was interrupted before it ended."""
    routing: bytes = field(default=b"", repr=False)
    """A mixture's experts at each position of the prompt and the reply, if the engine records them."""

    def trajectory(self, prompt: tuple[int, ...], images: tuple[ImageRef, ...], start: int = 0) -> Trajectory:
        """Returns the prompt and this reply. The actions are the tokens that the model drew, from index `start` on."""
        drawn = [at for at in range(start, len(self.tokens)) if self.logprobs[at] != FORCED]
        actions, logprobs = tuple(len(prompt) + at for at in drawn), tuple(self.logprobs[at] for at in drawn)
        return Trajectory(prompt + self.tokens, actions, logprobs, images, routing=self.routing)


@dataclass(frozen=True)
class Vocabulary:
    """The little that an engine knows of the tokenizer."""

    stop_tokens: frozenset[int]
    decode: Callable[[list[int]], str]


class Engine(Protocol):
    def refresh(self, policy: Policy) -> None:
        """Samples from the policy's present weights from now on. Called only when nothing is in flight."""

    def release_weights(self) -> None:
        """Frees what memory the update can use: the cache, and a copy of the weights if possible.

        Call `refresh` next.
        """

    def submit(self, request: Request) -> int:
        """Queues a request, and returns the handle that its completions will carry."""

    def release(self, handle: int, sample: int) -> None:
        """Frees the cache that was kept for a sample, since no turn will go on from it."""

    def step(self) -> list[Completion]:
        """Does some work, and returns what finished."""

    def interrupt(self) -> list[Completion]:
        """Ends all work in flight, and returns every reply that `step` has not yet returned, as far as it has got.

        A later request can pass the unfinished ones as `resumes`, also after a `refresh`.
        """

    def close(self) -> None:
        """Removes whatever the engine has put outside this process, such as weights on a server."""


def cache_too_small(budget_tokens: int, needed_tokens: int) -> UserError:
    """Returns the error for a cache that cannot hold even one prompt with its reply."""
    return UserError(
        f"rollout.engine.cache_gb holds {budget_tokens} tokens, and one prompt with its reply needs "
        f"{needed_tokens}. Raise it, or lower rollout.max_new_tokens."
    )


@explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
def complete(engine: Engine, requests: Sequence[Request]) -> list[list[Completion]]:
    """Runs the requests to their ends, and returns each one's samples in order."""
    handles = [engine.submit(request) for request in requests]
    finished: dict[tuple[int, int], Completion] = {}
    wanted = sum(len(request.seeds) for request in requests)
    while len(finished) < wanted:
        finished.update({(done.handle, done.sample): done for done in engine.step()})
    return [
        [finished[handle, sample] for sample in range(len(request.seeds))]
        for handle, request in zip(handles, requests, strict=True)
    ]
