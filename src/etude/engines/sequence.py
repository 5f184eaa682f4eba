"""A reply that is being written, and the rules for when it is done."""

import random
from collections.abc import Sequence

from etude.engines.interface import Completion, Request, Vocabulary
from etude.types import StopReason, joined_routing


class SequenceState:
    def __init__(self, handle: int, sample: int, request: Request, vocabulary: Vocabulary) -> None:
        self.handle, self.sample, self.request = handle, sample, request
        begun = request.resumes[sample] if request.resumes else None
        self.tokens = list(begun.tokens) if begun else []
        self.stop: StopReason | None = None
        self._logprobs = list(begun.logprobs) if begun else []
        self._entropy = begun.entropy if begun else 0.0
        self.routing: list[bytes] = []
        """The experts that were used at each position, from the prompt's first."""
        self._begun_routing = begun.routing if begun else b""
        self._vocabulary = vocabulary
        # A token holds at least a byte, and decoding may drop the first one's leading space.
        self._tail = max((len(text.encode()) for text in request.sampling.stop), default=0) + 1
        self.rewind_rng()

    def rewind_rng(self) -> None:
        """Sets `rng` to give the next token's uniform number, which depends only on the seed and the position."""
        self.rng = random.Random(self.request.seeds[self.sample])
        for _ in self.tokens:
            self.rng.random()

    @property
    def tokens_left(self) -> int:
        """How many more tokens an unfinished reply may have. One that was begun under a higher limit gets one."""
        return max(1, self.request.sampling.max_new_tokens - len(self.tokens))

    def add(self, token: int, logprob: float, entropy: float) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._entropy += entropy
        if token in self._vocabulary.stop_tokens:
            self.stop = "eos"
        elif self.request.sampling.stop and self._holds_stop_string():
            self.stop = "stop_string"
        elif len(self.tokens) >= self.request.sampling.max_new_tokens:
            self.stop = "length"
        elif self.request.watch:
            self.request.watch(tuple(self.tokens))

    def add_several(self, tokens: Sequence[int], logprobs: Sequence[float], entropies: Sequence[float]) -> None:
        """Adds the tokens in order until the reply ends, and drops the rest."""
        may_end = len(tokens) >= self.tokens_left or not self._vocabulary.stop_tokens.isdisjoint(tokens)
        if not (may_end or self.request.watch or (self.request.sampling.stop and self._holds_stop_string(tokens))):
            self.tokens += tokens
            self._logprobs += logprobs
            self._entropy += sum(entropies)
            return
        for drawn in zip(tokens, logprobs, entropies, strict=True):
            if not self.stop:
                self.add(*drawn)

    def add_routing(self, start: int, routing: Sequence[bytes]) -> None:
        """Records the experts from position `start` on. A position that is computed again keeps its first record."""
        self.routing += routing[len(self.routing) - start :]

    def completion(self) -> Completion:
        routing = b"".join(self.routing[: len(self.request.prompt) + len(self.tokens) - 1])
        written = (tuple(self.tokens), tuple(self._logprobs), self._entropy, self.stop)
        return Completion(self.handle, self.sample, *written, joined_routing(self._begun_routing, routing))

    def _holds_stop_string(self, coming: Sequence[int] = ()) -> bool:
        tail = self._vocabulary.decode([*self.tokens[-self._tail :], *coming])
        return any(text in tail for text in self.request.sampling.stop)
