"""Decides what is in the batch. It holds no tensors.

A prompt takes a *slot* of the cache and each of its replies a *row*. Both are kept dense, by moving the last one
into any gap, so that the engine always works on `[:count]`.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from etude.engines.interface import Request, cache_too_small
from etude.engines.sequence import SequenceState

T = TypeVar("T")


@dataclass(frozen=True)
class Capacity:
    slots: int
    prompt_length: int
    rows: int
    reply_length: int

    @property
    def tokens(self) -> int:
        return self.slots * self.prompt_length + self.rows * self.reply_length

    def holds(self, request: Request) -> bool:
        return len(request.prompt) <= self.prompt_length and request.sampling.max_new_tokens <= self.reply_length


@dataclass(frozen=True)
class Moves:
    """Holds the (from, to) pairs of rows and slots that the cache must copy to stay dense."""

    rows: list[tuple[int, int]]
    slots: list[tuple[int, int]]


def plan_capacity(requests: Sequence[Request], budget_tokens: int, max_rows: int, state_tokens: int = 0) -> Capacity:
    """Returns the capacity with the most rows that fit the budget, and the slots that those need.

    The recurrent states of each row and each slot count as `state_tokens` more tokens.
    """
    prompt_length = max(len(request.prompt) for request in requests)
    reply_length = max(request.sampling.max_new_tokens for request in requests)
    samples = sum(len(request.seeds) for request in requests)
    for rows in range(min(samples, max_rows), 0, -1):
        needed = -(-rows * len(requests) // samples)
        affordable = (budget_tokens - rows * (reply_length + state_tokens)) // (prompt_length + state_tokens)
        if affordable >= needed:
            # Spare slots keep the rows busy while a prompt waits for its last long reply.
            return Capacity(min(affordable, len(requests), rows, 2 * needed), prompt_length, rows, reply_length)
    raise cache_too_small(budget_tokens, prompt_length + reply_length + 2 * state_tokens)


class Scheduler:
    def __init__(self) -> None:
        self.waiting: deque[SequenceState] = deque()
        self.rows: list[SequenceState] = []
        self.slots: list[int] = []
        """The handle of the request in each slot."""

    def waiting_requests(self) -> list[Request]:
        return list({sequence.handle: sequence.request for sequence in self.waiting}.values())

    def admit(self, capacity: Capacity) -> dict[int, Request]:
        """Starts waiting sequences in order, while there is room. Returns the prompts to prefill, by slot."""
        prompts = {}
        while self.waiting and len(self.rows) < capacity.rows:
            sequence = self.waiting[0]
            if sequence.handle not in self.slots:
                if len(self.slots) == capacity.slots or not capacity.holds(sequence.request):
                    break
                prompts[len(self.slots)] = sequence.request
                self.slots.append(sequence.handle)
            self.rows.append(self.waiting.popleft())
        return prompts

    def retire(self) -> tuple[list[SequenceState], Moves]:
        """Takes out the finished sequences, and the prompts that no sequence needs any more."""
        finished = [sequence for sequence in self.rows if sequence.stop]
        rows = _close_gaps(self.rows, [not sequence.stop for sequence in self.rows])
        needed = {sequence.handle for sequence in self.rows} | ({self.waiting[0].handle} if self.waiting else set())
        return finished, Moves(rows, _close_gaps(self.slots, [handle in needed for handle in self.slots]))

    def slot_of_each_row(self) -> list[int]:
        slot_of = {handle: slot for slot, handle in enumerate(self.slots)}
        return [slot_of[sequence.handle] for sequence in self.rows]


def _close_gaps(items: list[T], keep: list[bool]) -> list[tuple[int, int]]:
    count = sum(keep)
    gaps = [index for index in range(count) if not keep[index]]
    moves = list(zip((index for index in range(count, len(items)) if keep[index]), gaps, strict=True))
    for source, gap in moves:
        items[gap] = items[source]
    del items[count:]
    return moves
