"""Wraps an engine so that a reply's thought is closed after a number of tokens, and the reply then goes on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import TypeAlias

from etude.engines.interface import FORCED, Completion, Engine, Request
from etude.model.policy import Policy
from etude.system.seeds import derive_seed
from etude.types import joined_routing

_Place: TypeAlias = tuple[int, int]
"""A request's handle, and the index of one of its samples."""


@dataclass(frozen=True)
class _Part:
    """Describes one of a reply's two requests to the wrapped engine: up to the budget, or after it."""

    request: Request
    place: _Place
    head: Completion | None
    """This is the reply up to the budget, with any forced tokens. It is None while those are being written."""


class BudgetedEngine:
    def __init__(
        self, engine: Engine, budget: int, closing: Callable[[Sequence[int], Sequence[int]], tuple[int, ...]]
    ) -> None:
        """`closing` takes a prompt and a reply that has reached the budget, and returns the tokens to force, if any."""
        self._engine, self._budget, self._closing = engine, budget, closing
        self._handles = count()
        self._parts: dict[_Place, _Part] = {}
        self._kept: dict[_Place, _Place] = {}
        """Maps each sample that another turn may follow to its place in the wrapped engine."""

    def refresh(self, policy: Policy) -> None:
        self._engine.refresh(policy)

    def release_weights(self) -> None:
        self._engine.release_weights()

    def close(self) -> None:
        self._engine.close()

    def release(self, handle: int, sample: int) -> None:
        if place := self._kept.pop((handle, sample), None):
            self._engine.release(*place)

    def submit(self, request: Request) -> int:
        handle, limit = next(self._handles), request.sampling.max_new_tokens
        earlier = self._kept.pop(request.continues, None) if request.continues else None
        begun = request.resumes or (Completion(0, 0, (), (), 0.0, None),) * len(request.seeds)
        by_head: dict[tuple[int, ...] | None, list[int]] = {}
        for sample, reply in enumerate(begun):
            head = None if len(reply.tokens) < self._budget else self._head(request, reply).tokens
            by_head.setdefault(head, []).append(sample)
        for head, samples in by_head.items():
            replies = [replace(begun[sample], handle=handle, sample=sample) for sample in samples]
            if head is not None:
                self._submit_rest(request, replies, earlier)
                continue
            first = replace(
                request,
                seeds=tuple(request.seeds[sample] for sample in samples),
                sampling=replace(request.sampling, max_new_tokens=min(limit, self._budget)),
                keep=True,
                continues=earlier,
                resumes=tuple(replies) if request.resumes else (),
            )
            inner = self._engine.submit(first)
            self._parts |= {(inner, at): _Part(request, (handle, one), None) for at, one in enumerate(samples)}
        return handle

    def step(self) -> list[Completion]:
        return self._joined(self._engine.step(), going_on=True)

    def interrupt(self) -> list[Completion]:
        return self._joined(self._engine.interrupt(), going_on=False)

    def _joined(self, written: Sequence[Completion], *, going_on: bool) -> list[Completion]:
        """Returns the whole replies that these parts end. A first part that reached the budget starts the second."""
        replies = []
        for one in written:
            inner = (one.handle, one.sample)
            part = self._parts.pop(inner)
            reply = replace(one, handle=part.place[0], sample=part.place[1])
            if head := part.head:
                reply = replace(reply, tokens=head.tokens + one.tokens, logprobs=head.logprobs + one.logprobs)
                reply = replace(
                    reply, entropy=head.entropy + one.entropy, routing=joined_routing(head.routing, one.routing)
                )
            elif one.stop == "length" and self._budget < part.request.sampling.max_new_tokens:
                reply = replace(reply, stop=None)
                if going_on:
                    self._submit_rest(part.request, [reply], inner)
                    continue
            if part.request.keep:
                self._kept[part.place] = inner
            elif not head:
                self._engine.release(*inner)
            replies.append(reply)
        return replies

    def _head(self, request: Request, reply: Completion) -> Completion:
        """Returns the part of a reply that lies within the budget, with the tokens that are forced after it."""
        if len(reply.tokens) > self._budget:
            size = self._budget + len(list(takewhile(FORCED.__eq__, reply.logprobs[self._budget :])))
            return replace(reply, tokens=reply.tokens[:size], logprobs=reply.logprobs[:size])
        forced = self._closing(request.prompt, reply.tokens)
        if self._budget + len(forced) >= request.sampling.max_new_tokens:  # no room would be left for an answer
            return reply
        return replace(reply, tokens=reply.tokens + forced, logprobs=reply.logprobs + (FORCED,) * len(forced))

    def _submit_rest(self, request: Request, replies: Sequence[Completion], earlier: _Place | None) -> None:
        """Submits what follows the budget, for replies that are equal up to there. They may have gone further."""
        heads = [self._head(request, reply) for reply in replies]
        start, watch = heads[0].tokens, request.watch
        rests = [Completion(0, 0, r.tokens[len(start) :], r.logprobs[len(start) :], 0.0, None) for r in replies]
        seeds = (request.seeds[reply.sample] for reply in replies)
        rest = replace(
            request,
            prompt=request.prompt + start,
            seeds=tuple(derive_seed(seed, "after the budget") if start else seed for seed in seeds),
            sampling=replace(request.sampling, max_new_tokens=request.sampling.max_new_tokens - len(start)),
            watch=watch and (lambda tokens: watch(start + tokens)),
            continues=earlier,
            resumes=tuple(rests) if any(one.tokens for one in rests) else (),
        )
        inner = self._engine.submit(rest)
        self._parts |= {(inner, at): _Part(request, (one.handle, one.sample), one) for at, one in enumerate(heads)}
