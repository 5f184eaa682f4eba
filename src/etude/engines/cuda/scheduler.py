"""Decides which sequences are decoded next, and gives them pages.

Sequences run in the order in which they came. When pages run short, those kept for later turns are dropped first. Then
the newest sequence is preempted: it gives up its pages and waits, and its tokens are prefilled again on its return.
No decision depends on timing.
"""

from collections import deque
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from etude.engines.cuda.pages import PagePool, pages_for
from etude.engines.sequence import SequenceState
from etude.images.image_ref import ImageRef
from etude.kernels.inputs import PAGE_SIZE

BURST = 8
"""The most decoding steps between two looks by the host."""


@dataclass(eq=False)
class Prefix:
    """A request's prompt, whose pages all its samples share, also in their later turns."""

    tokens: tuple[int, ...]
    images: tuple[ImageRef, ...]
    pages: list[int] = field(default_factory=list)
    """Empty while it is not in the cache."""
    users: int = 0
    """How many sequences that are running or kept read it."""
    state: Any = None
    """The runner's: the [width] state that predicts the token after it."""
    next_position: int = 0
    """The runner's: that token's position. Images with positions on several axes make it less than the length."""
    recurrent: list[Any] = field(default_factory=list)
    """The runner's: the recurrent layers' states after it."""
    routing: list[bytes] = field(default_factory=list)
    """The runner's: the experts that were used at each of its positions."""


@dataclass(eq=False)
class PagedSequence:
    reply: SequenceState
    prefix: Prefix
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    """How many of its own tokens are in those pages."""
    slot: int = 0
    """Its row in the runner's table of states, while it runs."""

    @property
    def own_length(self) -> int:
        """How many tokens it has after the prefix: earlier turns, and the reply so far."""
        return len(self.reply.request.prompt) - len(self.prefix.tokens) + len(self.reply.tokens)

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.reply.request.prompt, *self.reply.tokens)


@dataclass(frozen=True)
class Schedule:
    """The work of one engine step."""

    new_prefixes: list[Prefix]
    admitted: list[PagedSequence]
    """These start or return now. Their own tokens from `cached` on are to be prefilled."""
    rows: list[PagedSequence]
    """All that are to be decoded, with those that share a prefix side by side."""
    steps: int


class Scheduler:
    def __init__(self, budget_tokens: int, max_batch: int) -> None:
        self.pool = PagePool(budget_tokens)
        self.reuses_turns = True
        """False if a later turn can reuse only the prefix, since recurrent states run on past a reply's end."""
        self.waiting: deque[PagedSequence] = deque()
        self.running: list[PagedSequence] = []
        self._kept: dict[tuple[int, int], PagedSequence] = {}
        """Finished turns that another may go on from, by handle and sample, oldest first."""
        self._stored: list[Prefix] = []
        self._free_slots = list(range(max_batch, 0, -1))

    def add(self, replies: list[SequenceState]) -> None:
        """Queues the samples of one request."""
        prefix = Prefix(replies[0].request.prompt, replies[0].request.images)
        self.waiting += [PagedSequence(reply, prefix) for reply in replies]

    def schedule(self) -> Schedule:
        """Gives every row pages for the coming steps. Nothing is admitted in a step that had to preempt."""
        new_prefixes: list[Prefix] = []
        admitted: list[PagedSequence] = []
        if self._extend_running() or not self.running:
            while self.waiting and self._free_slots and self._admit(self.waiting[0], new_prefixes):
                admitted.append(self.waiting.popleft())
        self._drop_unused_prefixes()
        by_prefix: dict[Prefix, list[PagedSequence]] = {}
        for sequence in self.running:
            by_prefix.setdefault(sequence.prefix, []).append(sequence)
        steps = min(BURST, max(sequence.reply.tokens_left for sequence in self.running))
        return Schedule(new_prefixes, admitted, [row for rows in by_prefix.values() for row in rows], steps)

    def retire(self) -> list[SequenceState]:
        """Notes that the running sequences' new tokens are cached, and takes out those that have finished."""
        finished = []
        for sequence in self.running:
            sequence.cached, reply = sequence.own_length, sequence.reply
            if reply.stop:
                finished.append(reply)
                self._free_slots.append(sequence.slot)
                if reply.request.keep:
                    self.pool.trim(sequence.pages, sequence.cached)
                    self._kept[reply.handle, reply.sample] = sequence
                else:
                    self._evict(sequence)
        self.running = [sequence for sequence in self.running if not sequence.reply.stop]
        return finished

    def release(self, handle: int, sample: int) -> None:
        if kept := self._kept.pop((handle, sample), None):
            self._evict(kept)

    def empty_cache(self) -> None:
        """Preempts every running sequence, and drops all that is kept."""
        while self.running:
            self._preempt_newest()
        for place in list(self._kept):
            self.release(*place)
        self._drop_unused_prefixes()

    def _extend_running(self) -> bool:
        """Returns whether there were enough pages with no sequence preempted."""
        count, index = len(self.running), 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.cached + BURST <= len(sequence.pages) * PAGE_SIZE:  # as it is seven times in eight
                index += 1
            elif self._make_room(pages_for(_tokens_after_burst(sequence)) - len(sequence.pages)):
                self.pool.extend(sequence.pages, _tokens_after_burst(sequence))
                index += 1
            else:
                self._preempt_newest()
        return len(self.running) == count

    def _admit(self, sequence: PagedSequence, new_prefixes: list[Prefix]) -> bool:
        """A page is left free for each running sequence to grow into, or the newcomer would soon be preempted."""
        earlier = self._earlier_turn(sequence)
        prefix = earlier.prefix if earlier else sequence.prefix
        sequence_pages = pages_for(len(sequence.prefix.tokens) - len(prefix.tokens) + _tokens_after_burst(sequence))
        needed = (
            sequence_pages
            - (len(earlier.pages) if earlier else 0)
            + (0 if prefix.pages else pages_for(len(prefix.tokens)))
        )
        prefix.users += 1
        if not self._make_room(needed + len(self.running), sparing=earlier):
            prefix.users -= 1
            return False
        if earlier:
            # At least the last token is prefilled again, since its state predicts the reply's first.
            shared = len(commonprefix([earlier.tokens, sequence.reply.request.prompt[:-1]]))  # noqa: RUF071
            sequence.reply.add_routing(0, earlier.reply.routing[:shared])
            shared = shared if self.reuses_turns else len(prefix.tokens)
            sequence.prefix, sequence.cached = prefix, shared - len(prefix.tokens)
            sequence.pages, earlier.pages = earlier.pages, []
            self.pool.trim(sequence.pages, sequence.cached)
        if sequence.reply.request.continues:
            self.release(*sequence.reply.request.continues)
        if not prefix.pages:
            self.pool.extend(prefix.pages, len(prefix.tokens))
            self._stored.append(prefix)
            new_prefixes.append(prefix)
        self.pool.extend(sequence.pages, _tokens_after_burst(sequence))
        sequence.slot = self._free_slots.pop()
        self.running.append(sequence)
        return True

    def _earlier_turn(self, sequence: PagedSequence) -> PagedSequence | None:
        """Returns the kept turn that this sequence goes on from, if its prefix still begins this prompt."""
        request = sequence.reply.request
        earlier = self._kept.get(request.continues) if request.continues else None
        if earlier is None or earlier.prefix.images != request.images:
            return None
        return earlier if request.prompt[:-1][: len(earlier.prefix.tokens)] == earlier.prefix.tokens else None

    def _make_room(self, pages: int, sparing: PagedSequence | None = None) -> bool:
        """Drops kept turns, oldest first, until that many pages are free. Returns whether they are."""
        if self.pool.free < pages:
            self._drop_unused_prefixes()
            for place, kept in list(self._kept.items()):
                if self.pool.free < pages and kept is not sparing:
                    self.release(*place)
                    self._drop_unused_prefixes()
        return self.pool.free >= pages

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._free_slots.append(sequence.slot)
        self._evict(sequence)
        self.waiting.appendleft(sequence)

    def _evict(self, sequence: PagedSequence) -> None:
        self.pool.trim(sequence.pages)
        sequence.cached = 0
        sequence.prefix.users -= 1

    def _drop_unused_prefixes(self) -> None:
        for prefix in self._stored:
            if not prefix.users:
                self.pool.trim(prefix.pages)
                prefix.state, prefix.recurrent = None, []
        self._stored = [prefix for prefix in self._stored if prefix.users]


def _tokens_after_burst(sequence: PagedSequence) -> int:
    """Returns how many own tokens need pages. Steps past the reply's limit write to the padding page."""
    return sequence.own_length + min(BURST, sequence.reply.tokens_left)
