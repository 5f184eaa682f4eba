"""A reply that is being written, and the rules for when it is done."""

import random

from etude.engines.interface import Completion, Request, Vocabulary
from etude.types import StopReason


class Draft:
    def __init__(self, handle: int, sample: int, request: Request, vocabulary: Vocabulary) -> None:
        self.handle, self.sample, self.request = handle, sample, request
        self.rng = random.Random(request.seeds[sample])
        self.tokens: list[int] = []
        self.stop: StopReason | None = None
        self._logprobs: list[float] = []
        self._entropy = 0.0
        self._vocabulary = vocabulary
        # A token holds at least a byte, and decoding may drop the first one's leading space.
        self._tail = max((len(text.encode()) for text in request.sampling.stop), default=0) + 1

    def add(self, token: int, logprob: float, entropy: float) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._entropy += entropy
        sampling = self.request.sampling
        if token in self._vocabulary.stop_tokens:
            self.stop = "eos"
        elif sampling.stop and self._holds_stop_string():
            self.stop = "stop_string"
        elif len(self.tokens) == sampling.max_new_tokens:
            self.stop = "length"
        elif self.request.watch:
            self.request.watch(tuple(self.tokens))

    def completion(self) -> Completion:
        assert self.stop is not None
        return Completion(self.handle, self.sample, tuple(self.tokens), tuple(self._logprobs), self._entropy, self.stop)

    def _holds_stop_string(self) -> bool:
        tail = self._vocabulary.decode(self.tokens[-self._tail :])
        return any(text in tail for text in self.request.sampling.stop)
