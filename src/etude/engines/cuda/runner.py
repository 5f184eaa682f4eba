"""Runs what the scheduler has decided: the prefill of new tokens, and a burst of decoding steps."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from etude.engines.cuda.graphs import CudaGraphRunner
from etude.engines.cuda.scheduler import BURST, PagedSequence, Prefix, Schedule
from etude.engines.cuda.tables import DecodeTables, StepShape, padded_rows
from etude.engines.cuda.weights import SamplerWeights
from etude.engines.states import FRESH, StateStore
from etude.kernels.inputs import (
    PAGE_SIZE,
    AttentionSpec,
    DecodeBatch,
    Norm,
    PagedCache,
    Rotary,
    Run,
    Runs,
    SamplingBatch,
    rows_per_group,
    upload,
)
from etude.model.architectures import architecture_of
from etude.model.decoder import scaled
from etude.model.fused.head import head_logits
from etude.model.fused.stack import final_states, run_layers
from etude.model.inputs import Inputs, Span
from etude.model.memory import PREFILL_TOKENS
from etude.model.policy import Policy
from etude.model.rotary import RotaryKind, rotary_kinds, rotary_of_each_layer
from etude.model.toolkit import PassState


class Drawn(NamedTuple):
    """What a burst has drawn. Each has a list for every row, with an entry for every step."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    entropies: list[list[float]]
    routing: list[list[bytes]]
    """The experts that each drawn token then went to. A row's list is empty unless the model is a mixture."""


class _Prefill(NamedTuple):
    """The tokens of `span` from its start on, which go into `pages`. They follow `prefix`, if there is one."""

    span: Span
    pages: list[int]
    prefix: Prefix | None
    slot: int
    """Where the recurrent states go. After a prefix, they also come from there."""


class _Prefilled(NamedTuple):
    state: Tensor
    next_position: int
    routing: list[bytes]


class ModelRunner:
    """Between steps, a sequence is its pages, its recurrent states, and the state that predicts its next token."""

    def __init__(self, policy: Policy, max_batch: int, most_pages: int, *, merge: bool = True) -> None:
        self.policy, self.weights, self._ops = policy, SamplerWeights(policy, merge=merge), policy.ops
        device, dtype, self._family = policy.backend.device, policy.backend.dtype, architecture_of(policy.network)
        layers = [layer.parts for layer in self.weights.layers]
        specs = [layer.attention.spec for layer in layers if layer.attention]
        self.cache = PagedCache(specs, dtype, device)
        self._cache_layers = list(accumulate((layer.attention is not None for layer in layers), initial=0))
        self._tables = DecodeTables(max_batch, most_pages, min(rows_per_group(spec, dtype) for spec in specs), device)
        stateful = [op for layer in layers if layer.recurrent for op in layer.recurrent.stateful]
        self.recurrent, self._spare_slot = StateStore(stateful, max_batch + 2, device), max_batch + 1
        self._rehearsing = torch.zeros(1, dtype=torch.bool, device=device)
        """True while a step is tried and recorded. Like padding, it then writes recurrent states to the spare slot."""
        choices = policy.routing_layout[:2] if policy.routing_layout else (0, 0)
        self._routed = torch.zeros(BURST, padded_rows(max_batch), *choices, dtype=torch.int16, device=device)
        self._states = torch.zeros(max_batch + 1, self.weights.head[0].shape[1], dtype=dtype, device=device)
        """By a sequence's slot. The rows that pad a batch use slot 0."""
        self._drawn = torch.zeros(BURST, 3, padded_rows(max_batch), device=device)
        self._banned = upload(policy.banned, device) if policy.banned else None
        self._cap, self._rotary = self._family.logit_cap(policy.network), _TextRotary(policy)
        changed = [self._states, *self._drawn.unbind(1), self._tables.device.step]
        self._graphs = CudaGraphRunner(changed, dtype, enabled=self._ops.can_be_recorded)

    def prefill(self, schedule: Schedule) -> None:
        """Fills the cache for what has been admitted, and leaves each such sequence's state in its slot."""
        prefixes, admitted = schedule.new_prefixes, schedule.admitted
        if self.policy.encoder:
            self.policy.encoder.expect(image for prefix in prefixes for image in prefix.images)
        slots = {sequence.prefix: sequence.slot for sequence in admitted}
        starts = [_Prefill(Span(one.tokens, one.images), one.pages, None, slots[one]) for one in prefixes]
        behind, rests = [sequence for sequence in admitted if sequence.cached < sequence.own_length], []
        for one in behind:
            span = Span(one.tokens, one.prefix.images, len(one.prefix.tokens) + one.cached)
            rests.append(_Prefill(span, one.pages, one.prefix, one.slot))
        if self.recurrent:  # a sequence's own tokens go on from its prefix's last states, so they need a later pass
            results = self._prefill_all(starts)
            for prefix in prefixes:
                prefix.recurrent = self.recurrent.read(slots[prefix])
            for sequence in admitted:
                self.recurrent.write(sequence.slot, sequence.prefix.recurrent)
            results += self._prefill_all(rests)
        else:
            results = self._prefill_all(starts + rests)
        for prefix, result in zip(prefixes, results, strict=False):
            prefix.state, prefix.next_position, prefix.routing = result
        for sequence in admitted:
            sequence.reply.add_routing(0, sequence.prefix.routing)
        last_states = {}
        for sequence, rest, result in zip(behind, rests, results[len(prefixes) :], strict=True):
            last_states[sequence] = result.state
            sequence.reply.add_routing(rest.span.start, result.routing)
        if admitted:
            states = torch.stack([last_states.get(sequence, sequence.prefix.state) for sequence in admitted])
            self._states.index_copy_(0, upload([sequence.slot for sequence in admitted], states.device), states)

    def decode(self, rows: list[PagedSequence], steps: int) -> Drawn:
        """Draws `steps` tokens for every row, with one copy to the device and one back. A row may run past its end."""
        shape = self._tables.send(rows, steps)
        if self.recurrent:
            self._rehearsing.fill_(True)
        step = self._graphs.prepared(shape, partial(self._decode_step, shape))
        if self.recurrent:
            self._rehearsing.fill_(False)
        for _ in range(steps):
            step()
        tokens, logprobs, entropies = self._drawn.cpu()[:steps, :, : len(rows)].permute(1, 2, 0)
        routing: list[list[bytes]] = [[] for _ in rows]
        if layout := self.policy.routing_layout:
            routing = list(map(layout.encode, self._routed.cpu()[:steps, : len(rows)].unbind(1)))
        return Drawn(tokens.long().tolist(), logprobs.tolist(), entropies.tolist(), routing)

    def _decode_step(self, shape: StepShape) -> None:
        """Draws a token from each row's state, and runs it through the model for the next state. This is recorded."""
        tables, rows, weights = self._tables.device, shape.rows, self.weights
        positions, cache_slots, own_lengths, uniforms = tables.by_step.index_select(0, tables.step)[0, :, :rows]
        logits = head_logits(self._states.index_select(0, tables.state_slots[:rows]), *weights.head, self._banned)
        sampling = SamplingBatch(tables.settings[:rows], uniforms.view(torch.float32), shape.cuts)
        drawn = self._ops.sample(logits, sampling, self._cap)
        self._drawn[:, :, :rows].index_copy_(0, tables.step, drawn[None])

        batch = DecodeBatch(tables.page_table, tables.own_start[:rows], own_lengths, tables.groups[: shape.groups])
        inputs, rotaries = Inputs(drawn[0].long(), positions), self._rotary(positions)
        writes = slots = tables.state_slots[:rows]
        if self.recurrent:
            writes = slots.masked_fill((slots == FRESH) | self._rehearsing, self._spare_slot)
        state = PassState(self.recurrent.stepping(slots, writes))
        states = self._forward(inputs, rotaries, cache_slots, partial(self._ops.attend_decode, batch=batch), state)
        self._states.index_copy_(0, slots, states)
        if self.policy.routing_layout:
            self._routed[:, :rows].index_copy_(0, tables.step, state.routing.used()[None].short())
        tables.step.add_(1)

    def _prefill_all(self, work: list[_Prefill]) -> list[_Prefilled]:
        return [result for batch in _batches(work) for result in self._prefill_together(batch)]

    def _prefill_together(self, batch: list[_Prefill]) -> list[_Prefilled]:
        """Returns the last state of each span, the position that follows it, and the routing of its tokens."""
        device, inputs = self.policy.backend.device, self.policy.lay_out([one.span for one in batch])
        runs: list[Run] = []
        pages: list[int] = []
        slots: list[int] = []
        for span, own_pages, prefix, _ in batch:
            prefix_pages, prefix_length = (prefix.pages, len(prefix.tokens)) if prefix else ([], 0)
            offsets = range(span.start - prefix_length, len(span.tokens) - prefix_length)
            runs.append(
                Run(len(slots), len(offsets), len(pages) + len(prefix_pages), len(pages), prefix_length, offsets.start)
            )
            pages += prefix_pages + own_pages
            slots += [own_pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in offsets]
        reads, lengths = [one.slot if one.prefix else FRESH for one in batch], [run.length for run in runs]
        state = PassState(self.recurrent.scanning(reads, [one.slot for one in batch], lengths))
        states = self._forward(
            inputs,
            rotary_of_each_layer(self.policy.network, inputs.positions),
            upload(slots, device, torch.int32),
            partial(self._ops.attend_prefill, runs=Runs(runs, device, pages)),
            state,
            upload([run.start + run.length - 1 for run in runs], device),
        )
        next_positions = [len(one.span.tokens) for one in batch]
        if inputs.positions.dim() > 1:
            each = inputs.positions.cpu().split(lengths, dim=1)
            next_positions = [int(positions.max()) + 1 for positions in each]
        routing = layout.encode(state.routing.used()) if (layout := self.policy.routing_layout) else []
        return list(
            map(_Prefilled, states, next_positions, (routing[run.start : run.start + run.length] for run in runs))
        )

    def _forward(
        self,
        inputs: Inputs,
        rotaries: list[Rotary | None],
        cache_slots: Tensor,
        attend_in_cache: Callable[..., Tensor],
        state: PassState,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Writes each row's keys and values to its cache slot, and returns what the head reads for `rows`."""

        def attend(
            index: int,
            qkv: Tensor,
            spec: AttentionSpec,
            rotary: Rotary | None,
            norms: tuple[Norm, Norm] | None,
            sinks: Tensor | None,
        ) -> Tensor:
            qkv = self._ops.rotate_and_store(qkv, spec, rotary, norms, self.cache, index, cache_slots)
            return attend_in_cache(qkv, spec, cache=self.cache, layer=index, sinks=sinks)

        def run(index: int, wanted: Tensor | None, *terms: Tensor) -> tuple[Tensor, ...]:
            return self.weights.layers[index](
                rotaries[index], partial(attend, self._cache_layers[index]), state, wanted, *terms
            )

        terms = run_layers(self.weights.embed(inputs.tokens, state), inputs, run, len(rotaries), rows)
        return scaled(final_states(self._ops, terms, self.weights.final_norm), self._family.logit_scale)


class _TextRotary:
    """The rotary embedding of text tokens in three launches, where the model's own module takes seven or more."""

    def __init__(self, policy: Policy) -> None:
        network, self._kinds = policy.network, rotary_kinds(policy.network)
        by_width: dict[int, list[RotaryKind]] = {}
        for kind in filter(None, dict.fromkeys(self._kinds)):
            by_width.setdefault(kind.pairs, []).append(kind)
        self._stacks: list[tuple[list[RotaryKind], Tensor, Tensor | None]] = []
        """The kinds of each width, with their [kinds, 1, pairs] frequencies and scales."""
        for kinds in by_width.values():
            given = [
                (kind, kind.setting(network, "inv_freq").float(), kind.setting(network, "attention_scaling"))
                for kind in kinds
            ]
            frequencies = torch.stack([kind.padded(own, 0) for kind, own, _ in given])[:, None]
            scales = torch.stack([kind.padded(torch.full_like(own, scale), 1) for kind, own, scale in given])[:, None]
            self._stacks.append((kinds, frequencies, scales if any(scale != 1 for *_, scale in given) else None))

    def __call__(self, positions: Tensor) -> list[Rotary | None]:
        made: dict[RotaryKind | None, Rotary] = {}
        for kinds, frequencies, scales in self._stacks:
            angles = positions[:, None] * frequencies
            cos, sin = (table if scales is None else table * scales for table in (angles.cos(), angles.sin()))
            made |= zip(kinds, map(Rotary, cos, sin), strict=True)
        return list(map(made.get, self._kinds))


def _batches(work: list[_Prefill]) -> Iterator[list[_Prefill]]:
    """Keeps the order, since a sequence's prefix must be in the cache no later than its own tokens."""
    batch: list[_Prefill] = []
    tokens = 0
    for one in work:
        length = len(one.span.tokens) - one.span.start
        if batch and tokens + length > PREFILL_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(one)
        tokens += length
    if batch:
        yield batch
