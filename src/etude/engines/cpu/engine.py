"""Joins the scheduler, the cache, the decoder and the sampler."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, count, pairwise

import torch
from torch import Tensor, nn

from etude.engines.cpu.cache import Cache, ResumedReply
from etude.engines.cpu.prefix_cache import CachedPrefix, PrefixCache
from etude.engines.cpu.scheduler import Scheduler, plan_capacity
from etude.engines.cpu.weights import borrow, fuse, readable_stack
from etude.engines.interface import Completion, Request, Vocabulary
from etude.engines.sampler import extend
from etude.engines.sequence import SequenceState
from etude.engines.states import FRESH, state_bytes
from etude.model.backend import explaining_out_of_memory, matmul_dtype
from etude.model.decoder import Attend, Decoder, Projection, scaled, soft_cap
from etude.model.inputs import Inputs, Span
from etude.model.policy import Policy
from etude.model.recurrent.base import Recur
from etude.model.sharing import Sharing, once_each, rows_saved
from etude.model.toolkit import PassState

_PREFILL_TOKENS = 1536


class CpuEngine:
    def __init__(self, vocabulary: Vocabulary, cache_tokens: int, max_batch: int, *, merge: bool = True) -> None:
        self._merge = merge
        self._vocabulary, self._cache_tokens, self._max_batch = vocabulary, cache_tokens, max_batch
        self._scheduler = Scheduler()
        self._prefix_cache = PrefixCache(cache_tokens)
        self._handles = count()
        self._cache: Cache | None = None
        self._prompt_states: dict[int, Tensor] = {}
        """Maps a handle to the hidden state that predicts the first token of each of its samples."""
        self._reply_starts: dict[int, int] = {}
        """Maps a handle to its replies' first position, which Qwen's images make less than the prompt's length."""
        self._prompt_routing: dict[int, list[bytes]] = {}

    @explaining_out_of_memory("copying the weights for sampling", "rollout.engine.merge_weights=false needs no copy.")
    @torch.inference_mode()
    def refresh(self, policy: Policy) -> None:
        self.release_weights()
        self._policy = policy
        policy.shards.gather()
        dtype = matmul_dtype(policy.backend.device, policy.backend.dtype)
        self._like = torch.empty(0, dtype=dtype, device=policy.backend.device)

        def project(layers: Sequence[nn.Module]) -> Projection:
            return fuse(layers, dtype) if self._merge or not policy.can_lend(layers) else borrow(layers, dtype)

        self._head = project([policy.network.get_output_embeddings()])
        stack = partial(readable_stack, dtype=dtype)
        self._decoder = Decoder(policy.network, dtype, project, store_experts=stack)
        layers = [block.parts for block in self._decoder.blocks]
        self._specs = [layer.attention.spec for layer in layers if layer.attention]
        self._stateful = [op for layer in layers if layer.recurrent for op in layer.recurrent.stateful]
        token_bytes = sum(2 * spec.num_kv_heads * spec.head_dim for spec in self._specs) * dtype.itemsize
        self._state_tokens = state_bytes(self._stateful) // token_bytes
        self._prefix_cache = PrefixCache(self._cache_tokens, self._state_tokens)

    def release_weights(self) -> None:
        if self._scheduler.rows or self._scheduler.waiting:
            raise RuntimeError("The weights cannot change while replies are in flight.")
        self._prefix_cache = PrefixCache(self._cache_tokens)
        if hasattr(self, "_decoder"):
            del self._decoder, self._head, self._stateful
            self._policy.shards.release()

    def close(self) -> None:
        """Does nothing, as this engine has put nothing outside the process."""

    def submit(self, request: Request) -> int:
        handle = next(self._handles)
        self._scheduler.waiting += [
            SequenceState(handle, n, request, self._vocabulary) for n in range(len(request.seeds))
        ]
        return handle

    def release(self, handle: int, sample: int) -> None:
        self._prefix_cache.release(handle, sample)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Adds a token to every running reply, and to those that there is now room for."""
        scheduler = self._scheduler
        if not scheduler.rows and not scheduler.waiting:
            return []
        cache = self._cache = self._cache or self._allocate()
        running = len(scheduler.rows)
        states, rows = self._decode(cache) if running else ([], [])
        self._prefill(cache, scheduler.admit(cache.capacity))
        admitted = dict(enumerate(scheduler.rows[running:], running))
        for row, sequence in admitted.items():
            cache.states.copy(cache.slot_entry(scheduler.slots.index(sequence.handle)), cache.row_entry(row))
            sequence.add_routing(0, self._prompt_routing[sequence.handle])
        resumed = self._prefill_replies(cache, [row for row, sequence in admitted.items() if sequence.tokens])
        # A resumed reply has a state of its own. Those that begin now share their prompt's.
        sources = [(sequence.handle, row if row in resumed else -1) for row, sequence in admitted.items()]
        new = {source: row for row, source in enumerate(dict.fromkeys(sources), sum(map(len, states)))}
        if states := [*states, *(resumed.get(row, self._prompt_states[handle]) for handle, row in new)]:
            family = self._decoder.family
            logits = self._head(scaled, torch.cat(states), family.logit_scale)[0]
            logits = soft_cap(logits, family.logit_cap(self._policy.network))
            extend(scheduler.rows, logits, self._policy.banned, [*rows, *map(new.__getitem__, sources)])

        self._hold_finished(cache)
        finished, moves = scheduler.retire()
        cache.move(moves, max((len(sequence.tokens) for sequence in scheduler.rows), default=0))
        self._prompt_states = {handle: self._prompt_states[handle] for handle in scheduler.slots}
        self._reply_starts = {handle: self._reply_starts[handle] for handle in scheduler.slots}
        self._prompt_routing = {handle: self._prompt_routing[handle] for handle in scheduler.slots}
        if not scheduler.slots:
            self._cache = None  # the update can use the memory
        return [sequence.completion() for sequence in finished]

    def interrupt(self) -> list[Completion]:
        sequences = [*self._scheduler.rows, *self._scheduler.waiting]
        self._scheduler, self._cache = Scheduler(), None
        self._prompt_states, self._reply_starts, self._prompt_routing = {}, {}, {}
        return [sequence.completion() for sequence in sequences]

    def _allocate(self) -> Cache:
        requests = self._scheduler.waiting_requests()
        capacity = plan_capacity(requests, self._cache_tokens, self._max_batch, self._state_tokens)
        if self._policy.encoder:
            self._policy.encoder.expect(image for request in requests for image in request.images)
        return Cache(capacity, self._specs, self._stateful, self._like)

    def _prefill(self, cache: Cache, waiting: dict[int, Request]) -> None:
        """Prefills prompts by slot. Short ones go together, and a later turn's prompt needs only its new tokens."""
        spans = {}
        for slot, request in waiting.items():
            if past := self._prefix_cache.take(request):
                cache.restore(slot, past)
            self._prompt_routing[self._scheduler.slots[slot]] = list(past.routing) if past else []
            spans[slot] = Span(request.prompt, request.images, len(past.tokens) if past else 0)
        batches: list[dict[int, Span]] = []
        for slot, span in sorted(spans.items(), key=lambda item: bool(item[1].start)):
            if not (batches and _go_together([*batches[-1].values(), span])):
                batches.append({})
            batches[-1][slot] = span
        for batch in batches:
            starts, inputs = [span.start for span in batch.values()], self._policy.lay_out(list(batch.values()))
            lengths = [len(span.tokens) - span.start for span in batch.values()]
            attend = (
                cache.extending(list(batch), starts, lengths) if starts[0] else cache.prefilling(list(batch), lengths)
            )
            entries = list(map(cache.slot_entry, batch))
            recur = cache.states.scanning(entries if starts[0] else [FRESH] * len(batch), entries, lengths)
            results = self._run_spans(list(batch.values()), inputs, attend, recur)
            for slot, (state, routing), positions in zip(
                batch, results, inputs.positions.split(lengths, -1), strict=True
            ):
                handle = self._scheduler.slots[slot]
                self._prompt_states[handle], self._reply_starts[handle] = state, int(positions.max()) + 1
                self._prompt_routing[handle] += routing

    def _prefill_replies(self, cache: Cache, rows: list[int]) -> dict[int, Tensor]:
        """Fills the cache for the resumed replies in these rows, and returns the state after each one's last token."""
        sequences, slots = self._scheduler.rows, self._scheduler.slot_of_each_row() if rows else []
        batches: list[list[int]] = []
        room = 0
        for row in rows:
            if len(sequences[row].tokens) > room:
                batches.append([])
                room = _PREFILL_TOKENS
            batches[-1].append(row)
            room -= len(sequences[row].tokens)
        states: dict[int, Tensor] = {}
        for batch in batches:
            replies, spans, positions = [], [], list[int]()
            for row in batch:
                request, tokens, start = (
                    sequences[row].request,
                    sequences[row].tokens,
                    self._reply_starts[sequences[row].handle],
                )
                replies.append(ResumedReply(row, len(tokens), slots[row], len(request.prompt)))
                spans.append(Span((*request.prompt, *tokens), request.images, len(request.prompt)))
                positions += range(start, start + len(tokens))
            inputs = Inputs(
                self._ids([token for row in batch for token in sequences[row].tokens]), self._ids(positions)
            )
            entries = list(map(cache.row_entry, batch))
            recur = cache.states.scanning(entries, entries, [reply.length for reply in replies])
            results = self._run_spans(spans, inputs, cache.resuming(replies), recur)
            for row, span, (state, routing) in zip(batch, spans, results, strict=True):
                states[row] = state
                sequences[row].add_routing(span.start, routing)
        return states

    def _run_spans(
        self, spans: list[Span], inputs: Inputs, attend: Attend, recur: Recur
    ) -> list[tuple[Tensor, list[bytes]]]:
        """Returns the [1, width] state after each span, and the routing of its tokens."""
        bounds = list(accumulate((len(span.tokens) - span.start for span in spans), initial=0))
        state, ends = PassState(recur), self._ids([end - 1 for end in bounds[1:]])
        last, routing = self._decoder(*once_each(spans, inputs, attend, ends, state)), self._recorded(state)
        return [(one, routing[start:stop]) for one, (start, stop) in zip(last.split(1), pairwise(bounds), strict=True)]

    def _recorded(self, state: PassState) -> list[bytes]:
        layout = self._policy.routing_layout
        return layout.encode(state.routing.used()) if layout else []

    def _hold_finished(self, cache: Cache) -> None:
        for row, sequence in enumerate(self._scheduler.rows):
            prompt, inputs = sequence.request.prompt, len(sequence.tokens) - 1
            if (
                sequence.stop
                and sequence.request.keep
                and self._prefix_cache.fits(sequence.handle, len(prompt), inputs)
            ):
                shared = self._prefix_cache.prompt_of(sequence.handle)
                if shared is None:
                    shared = cache.copy_of_prompt(self._scheduler.slots.index(sequence.handle), len(prompt))
                own = (cache.copy_of_reply(row, inputs), cache.states.read(cache.row_entry(row)), sequence.routing)
                past = CachedPrefix((*prompt, *sequence.tokens[:-1]), shared, *own)
                self._prefix_cache.keep(sequence.handle, sequence.sample, past)

    def _decode(self, cache: Cache) -> tuple[list[Tensor], list[int]]:
        """Returns the new states, and each sequence's row in them.

        Sequences that are equal so far are computed once.
        """
        sequences = self._scheduler.rows
        prompt_lengths = [len(sequence.request.prompt) for sequence in sequences]
        offsets = [len(sequence.tokens) - 1 for sequence in sequences]
        places = cache.places(self._scheduler.slot_of_each_row(), prompt_lengths, offsets)
        newest = [
            (sequence.tokens[-1], self._reply_starts[sequence.handle] + len(sequence.tokens) - 1)
            for sequence in sequences
        ]
        inputs = torch.tensor(newest, device=self._like.device)
        sharing = Sharing.among(((sequence.handle, *sequence.tokens) for sequence in sequences), inputs.device)
        entries = torch.arange(cache.row_entry(0), cache.row_entry(len(sequences)), device=inputs.device)
        state = sharing.narrow(PassState(cache.states.stepping(entries, entries)))
        states = self._decoder(sharing.narrowed(Inputs(*inputs.T)), cache.decoding(places, sharing), None, state)
        for sequence, routing in zip(sequences, self._recorded(state), strict=False):
            sequence.routing.append(routing)
        return [states], sharing.sources.tolist()

    def _ids(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._like.device)


def _go_together(spans: list[Span]) -> bool:
    rows = sum(len(span.tokens) - span.start for span in spans)
    if any(span.start for span in spans):
        return all(span.start for span in spans) and rows <= _PREFILL_TOKENS
    return rows - rows_saved(spans) <= _PREFILL_TOKENS
