"""Runs what the scheduler has decided: the prefill of new tokens, and a burst of decoding steps."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from etude.engines.cuda.graphs import CudaGraphRunner
from etude.engines.cuda.scheduler import BURST, PagedSequence, Prefix, Schedule
from etude.engines.cuda.tables import DecodeTables, StepShape, padded_rows
from etude.engines.cuda.weights import SamplerWeights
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
from etude.model.decoder import soft_cap_of
from etude.model.fused.head import head_logits
from etude.model.fused.stack import final_states, rotary_of_each_layer, run_layers
from etude.model.inputs import Inputs, Span
from etude.model.memory import PREFILL_TOKENS
from etude.model.policy import Policy


class Drawn(NamedTuple):
    """What a burst has drawn. Each has a list for every row, with an entry for every step."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    entropies: list[list[float]]


class _Prefill(NamedTuple):
    """The tokens of `span` from its start on, which go into `pages`. They follow `prefix`, if there is one."""

    span: Span
    pages: list[int]
    prefix: Prefix | None


class ModelRunner:
    """Between steps, a sequence is its pages and one state, from which its next token is drawn."""

    def __init__(self, policy: Policy, max_batch: int, most_pages: int) -> None:
        self.policy, self.weights, self._ops = policy, SamplerWeights(policy), policy.ops
        device, dtype, spec = policy.backend.device, policy.backend.dtype, self.weights.layers[0].spec
        self.cache = PagedCache(len(self.weights.layers), spec, dtype, device)
        self._tables = DecodeTables(max_batch, most_pages, rows_per_group(spec, dtype), device)
        self._states = torch.zeros(max_batch + 1, self.weights.head[0].shape[1], dtype=dtype, device=device)
        """By a sequence's slot. The rows that pad a batch use slot 0."""
        self._drawn = torch.zeros(BURST, 3, padded_rows(max_batch), device=device)
        self._banned = upload(policy.banned, device) if policy.banned else None
        self._cap, self._rotary = soft_cap_of(policy.network), _TextRotary(policy)
        changed = [self._states, *self._drawn.unbind(1), self._tables.device.step]
        self._graphs = CudaGraphRunner(changed, dtype, enabled=self._ops.can_be_recorded)

    def prefill(self, schedule: Schedule) -> None:
        """Fills the cache for what has been admitted, and leaves each such sequence's state in its slot."""
        prefixes, admitted = schedule.new_prefixes, schedule.admitted
        if self.policy.encoder:
            self.policy.encoder.expect(image for prefix in prefixes for image in prefix.images)
        behind = [sequence for sequence in admitted if sequence.cached < sequence.own_length]
        work = [_Prefill(Span(prefix.tokens, prefix.images), prefix.pages, None) for prefix in prefixes]
        for one in behind:
            span = Span(one.tokens, one.prefix.images, len(one.prefix.tokens) + one.cached)
            work.append(_Prefill(span, one.pages, one.prefix))
        results = [result for batch in _batches(work) for result in self._prefill_together(batch)]
        for prefix, (state, next_position) in zip(prefixes, results[: len(prefixes)], strict=True):
            prefix.state, prefix.next_position = state, next_position
        last_states = {one: state for one, (state, _) in zip(behind, results[len(prefixes) :], strict=True)}
        if admitted:
            states = torch.stack([last_states.get(sequence, sequence.prefix.state) for sequence in admitted])
            self._states.index_copy_(0, upload([sequence.slot for sequence in admitted], states.device), states)

    def decode(self, rows: list[PagedSequence], steps: int) -> Drawn:
        """Draws `steps` tokens for every row, with one copy to the device and one back. A row may run past its end."""
        shape = self._tables.send(rows, steps)
        step = self._graphs.prepared(shape, partial(self._decode_step, shape))
        for _ in range(steps):
            step()
        tokens, logprobs, entropies = self._drawn.cpu()[:steps, :, : len(rows)].permute(1, 2, 0)
        return Drawn(tokens.long().tolist(), logprobs.tolist(), entropies.tolist())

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
        states = self._forward(inputs, rotaries, cache_slots, partial(self._ops.attend_decode, batch=batch))
        self._states.index_copy_(0, tables.state_slots[:rows], states)
        tables.step.add_(1)

    def _prefill_together(self, batch: list[_Prefill]) -> list[tuple[Tensor, int]]:
        """Returns the last state of each span, and the position that follows it."""
        device, inputs = self.policy.backend.device, self.policy.lay_out([one.span for one in batch])
        runs: list[Run] = []
        pages: list[int] = []
        slots: list[int] = []
        for span, own_pages, prefix in batch:
            prefix_pages, prefix_length = (prefix.pages, len(prefix.tokens)) if prefix else ([], 0)
            offsets = range(span.start - prefix_length, len(span.tokens) - prefix_length)
            runs.append(
                Run(len(slots), len(offsets), len(pages) + len(prefix_pages), len(pages), prefix_length, offsets.start)
            )
            pages += prefix_pages + own_pages
            slots += [own_pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in offsets]
        states = self._forward(
            inputs,
            rotary_of_each_layer(self.policy.network, inputs.positions),
            upload(slots, device, torch.int32),
            partial(self._ops.attend_prefill, runs=Runs(runs, device, pages)),
            upload([run.start + run.length - 1 for run in runs], device),
        )
        next_positions = [len(one.span.tokens) for one in batch]
        if inputs.positions.dim() > 1:
            each = inputs.positions.cpu().split([run.length for run in runs], dim=1)
            next_positions = [int(positions.max()) + 1 for positions in each]
        return list(zip(states, next_positions, strict=True))

    def _forward(
        self,
        inputs: Inputs,
        rotaries: list[Rotary],
        cache_slots: Tensor,
        attend_in_cache: Callable[..., Tensor],
        rows: Tensor | None = None,
    ) -> Tensor:
        """Writes each row's keys and values to its cache slot, and returns what the head reads for `rows`."""

        def attend(
            index: int, qkv: Tensor, spec: AttentionSpec, rotary: Rotary | None, norms: tuple[Norm, Norm] | None
        ) -> Tensor:
            qkv = self._ops.rotate_and_store(qkv, spec, rotary, norms, self.cache, index, cache_slots)
            return attend_in_cache(qkv, spec, cache=self.cache, layer=index)

        def run(index: int, wanted: Tensor | None, *terms: Tensor) -> tuple[Tensor, ...]:
            return self.weights.layers[index](rotaries[index], partial(attend, index), wanted, *terms)

        terms = run_layers(self.weights.embed(inputs.tokens), inputs, run, len(rotaries), rows)
        return final_states(self._ops, terms, self.weights.final_norm)


class _TextRotary:
    """The rotary embedding of text tokens in three launches, where the model's own module takes seven or more."""

    def __init__(self, policy: Policy) -> None:
        body = policy.network.get_decoder()
        kinds = list(map(architecture_of(policy.network).rotary_emb_args, range(len(body.layers))))
        distinct = list(dict.fromkeys(kinds))
        self._kind_of_layer = list(map(distinct.index, kinds))

        def of_each_kind(name: str) -> list[Tensor]:
            return [getattr(body.rotary_emb, "_".join((*kind, name))) for kind in distinct]

        self._frequencies = torch.stack(of_each_kind("inv_freq")).float()[:, None]
        scales = [[[float(scale)]] for scale in of_each_kind("attention_scaling")]
        self._scales = None if scales == [[[1.0]]] * len(scales) else upload(scales, policy.backend.device)

    def __call__(self, positions: Tensor) -> list[Rotary]:
        angles = positions[:, None] * self._frequencies
        cos, sin = (table if self._scales is None else table * self._scales for table in (angles.cos(), angles.sin()))
        return [Rotary(cos[kind], sin[kind]) for kind in self._kind_of_layer]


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
