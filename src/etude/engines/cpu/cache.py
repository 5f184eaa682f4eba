"""The KV cache, which holds a prompt once and each reply by itself. Attention reads both parts and joins them."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from etude.engines.cpu.prefix_cache import CachedPrefix
from etude.engines.cpu.scheduler import Capacity, Moves
from etude.engines.states import FRESH, StateStore
from etude.kernels.cpu.library import kernels_for
from etude.kernels.cpu.rows import with_whole_rows
from etude.kernels.inputs import AttentionSpec
from etude.model.attention.base import TreeAttention
from etude.model.attention.cpu_split import attention_part, join
from etude.model.attention.plain import causal_attention
from etude.model.decoder import Attend, AttentionLayer
from etude.model.packing import Tree
from etude.model.recurrent.base import StatefulOp
from etude.model.sharing import Sharing

_UNSEEN = -1e30  # finite, so that a part which the window hides wholly gets weight 0 and not NaN


class DecodeMetadata(NamedTuple):
    """Says where a decoding step's rows are in the cache. The rows of one prompt query its keys together."""

    rows: Tensor
    """[4, rows]: each row's slot, its index in its group, its prompt's length, and its new token's offset."""
    rows_by_slot: Tensor
    """[slots, group size]: the rows that read each slot's prompt."""
    prompt_length: int
    reply_length: int


class ResumedReply(NamedTuple):
    """Says where an interrupted reply and its prompt lie in the cache."""

    row: int
    length: int
    slot: int
    prompt_length: int


class Cache:
    """Also holds the recurrent layers' states: at the end of each slot's prompt, and at the end of each row."""

    def __init__(
        self, capacity: Capacity, specs: Sequence[AttentionSpec], stateful: Sequence[StatefulOp], like: Tensor
    ) -> None:
        self.capacity, self._like = capacity, like
        shapes = [(spec.num_kv_heads, spec.head_dim) for spec in specs]

        def allocate(count: int, length: int) -> tuple[list[Tensor], list[Tensor]]:
            """Returns a tensor for all the layers of each shape, and each layer's view of it."""
            # Zeros, not empty memory: a masked NaN is still NaN.
            stacks = {one: like.new_zeros(n, 2, count, one[0], length, one[1]) for one, n in Counter(shapes).items()}
            return list(stacks.values()), [stacks[one][shapes[:at].count(one)] for at, one in enumerate(shapes)]

        self._prompt_stacks, self._prompts = allocate(capacity.slots, capacity.prompt_length)
        self._reply_stacks, self._replies = allocate(capacity.rows, capacity.reply_length)
        self.states = StateStore(stateful, self.row_entry(capacity.rows), like.device)

    def slot_entry(self, slot: int) -> int:
        return FRESH + 1 + slot

    def row_entry(self, row: int) -> int:
        return self.slot_entry(self.capacity.slots + row)

    def move(self, moves: Moves, longest_reply: int) -> None:
        for source, gap in moves.rows:
            for replies in self._reply_stacks:
                replies[:, :, gap, :, :longest_reply] = replies[:, :, source, :, :longest_reply]
            self.states.copy(self.row_entry(source), self.row_entry(gap))
        for source, gap in moves.slots:
            for prompts in self._prompt_stacks:
                prompts[:, :, gap] = prompts[:, :, source]
            self.states.copy(self.slot_entry(source), self.slot_entry(gap))

    def copy_of_prompt(self, slot: int, length: int) -> list[Tensor]:
        return [prompts[:, :, slot, :, :length].clone() for prompts in self._prompt_stacks]

    def copy_of_reply(self, row: int, length: int) -> list[Tensor]:
        return [replies[:, :, row, :, :length].clone() for replies in self._reply_stacks]

    def restore(self, slot: int, past: CachedPrefix) -> None:
        """Copies an earlier turn's prompt and reply to the start of this slot's prompt."""
        for prompts, prompt, reply in zip(self._prompt_stacks, past.prompt, past.reply, strict=True):
            prompts[:, :, slot, :, : prompt.shape[3]] = prompt
            prompts[:, :, slot, :, prompt.shape[3] : len(past.tokens)] = reply
        self.states.write(self.slot_entry(slot), past.states)

    def extending(self, slots: Sequence[int], starts: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Returns attention for the rest of prompts whose first `starts` tokens are already in their slots."""
        runs = list(pairwise(accumulate(lengths, initial=0)))

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            outputs = []
            for slot, known, (start, stop) in zip(slots, starts, runs, strict=True):
                stores = self._prompts[layer.number][:, slot : slot + 1, :, : known + stop - start]
                for store, states in zip(stores, (key, value), strict=True):
                    store[0, :, known:] = states[start:stop].transpose(0, 1)
                queries = query[None, start:stop].transpose(1, 2)
                outputs.append(
                    causal_attention(queries, stores[0], stores[1], layer.spec, layer.sinks)[0].transpose(0, 1)
                )
            return torch.cat(outputs)

        return attend

    def prefilling(self, slots: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Returns attention for whole prompts laid end to end, which also stores each in its slot."""
        runs = list(pairwise(accumulate(lengths, initial=0)))
        attention = TreeAttention([Tree(range(start, stop)) for start, stop in runs])

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for store, states in zip(self._prompts[layer.number], (key, value), strict=True):
                for slot, (start, stop) in zip(slots, runs, strict=True):
                    store[slot, :, : stop - start] = states[start:stop].transpose(0, 1)
            return attention(query, key, value, layer.spec, layer.sinks)

        return attend

    def resuming(self, replies: Sequence[ResumedReply]) -> Attend:
        """Returns attention for interrupted replies laid end to end, which also stores each in its row.

        Their prompts must be in their slots. Each prompt's keys and values become the prefix of a tree, with queries
        of zeros whose outputs are dropped.
        """
        trees, prefixes, end = [], [], 0
        for (slot, prompt_length), of_prompt in groupby(replies, key=lambda reply: (reply.slot, reply.prompt_length)):
            bounds = list(accumulate((reply.length for reply in of_prompt), initial=end + prompt_length))
            trees.append(Tree(range(end, bounds[0]), tuple(range(*run) for run in pairwise(bounds))))
            prefixes.append((slot, prompt_length, slice(end, bounds[0])))
            end = bounds[-1]
        attention, device = TreeAttention(trees), self._like.device
        in_pack = torch.tensor([at for tree in trees for branch in tree.branches for at in branch], device=device)
        in_cache = [(reply.row, offset) for reply in replies for offset in range(reply.length)]
        rows, offsets = torch.tensor(in_cache, device=device).T

        def attend(layer: AttentionLayer, *states: Tensor) -> Tensor:
            query, key, value = (one.new_zeros(end, *one.shape[1:]).index_copy_(0, in_pack, one) for one in states)
            for part, packed in enumerate((key, value)):
                self._replies[layer.number][part][rows, :, offsets] = states[1 + part].to(self._like.dtype)
                for slot, length, prefix in prefixes:
                    packed[prefix] = self._prompts[layer.number][part, slot, :, :length].transpose(0, 1)
            return attention(query, key, value, layer.spec, layer.sinks).index_select(0, in_pack)

        return attend

    def places(self, slots: Sequence[int], prompt_lengths: Sequence[int], offsets: Sequence[int]) -> DecodeMetadata:
        taken: Counter[int] = Counter()
        facts = []
        for slot, length, offset in zip(slots, prompt_lengths, offsets, strict=True):
            facts.append((slot, taken[slot], length, offset))
            taken[slot] += 1
        rows_by_slot = [[0] * max(taken.values()) for _ in range(max(slots) + 1)]
        for row, (slot, index, _, _) in enumerate(facts):
            rows_by_slot[slot][index] = row
        device = self._like.device
        rows = torch.tensor(facts).T.contiguous().to(device)
        return DecodeMetadata(rows, torch.tensor(rows_by_slot, device=device), max(prompt_lengths), max(offsets) + 1)

    def decoding(self, places: DecodeMetadata, sharing: Sharing) -> Attend:
        """Returns attention for one new token in each row, which also stores it. It is given only the distinct rows."""
        kernels = kernels_for(self._like)
        if kernels is None or any(replies.shape[-1] % 8 for replies in self._reply_stacks):
            return sharing.around(self._plain_decoding(places))
        room, facts, sources, owners = self.capacity, places.rows, sharing.sources, sharing.owners

        def attend(layer: AttentionLayer, *states: Tensor) -> Tensor:
            query, key, value = (with_whole_rows(one.to(self._like.dtype)) for one in states)
            outputs, spec = query.new_empty(query.shape), layer.spec
            kernels(
                "decode",
                *(query, query.stride(0), key, key.stride(0), value, value.stride(0)),
                *(self._prompts[layer.number], room.slots, room.prompt_length),
                *(self._replies[layer.number], room.rows, room.reply_length),
                *(facts, sources, len(sources), owners, len(owners)),
                *(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.window, spec.scale, float(spec.cap or 0)),
                *(0 if layer.sinks is None else layer.sinks, outputs),
            )
            return outputs

        return attend

    def _plain_decoding(self, places: DecodeMetadata) -> Attend:
        (slot_of, index_in_group, prompt_length, offset), rows_by_slot = places.rows, places.rows_by_slot
        device, dtype = self._like.device, self._like.dtype
        row = torch.arange(len(offset), device=device)

        @cache
        def biases(window: int, heads_per_key: int) -> tuple[Tensor, Tensor]:
            keys = torch.arange(places.prompt_length, device=device)
            in_prompt = (keys < prompt_length[:, None]) & (keys > (prompt_length + offset - window)[:, None])
            keys = torch.arange(places.reply_length, device=device)
            in_reply = (keys <= offset[:, None]) & (keys > (offset - window)[:, None])
            prompt_bias, reply_bias = (seen.logical_not().to(dtype) * _UNSEEN for seen in (in_prompt, in_reply))
            return prompt_bias[rows_by_slot].repeat_interleave(heads_per_key, dim=1)[:, None], reply_bias[:, None, None]

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            spec, (own_keys, own_values) = (
                layer.spec,
                self._replies[layer.number][:, : len(row), :, : places.reply_length],
            )
            own_keys[row, :, offset], own_values[row, :, offset] = key, value
            # Heads that share a key head count as more queries, so that no key is ever repeated.
            query = query.unflatten(1, (key.shape[1], -1))
            prompt_bias, reply_bias = biases(spec.window, query.shape[2])
            reply_part = attention_part(query, own_keys, own_values, reply_bias, spec.scale, spec.cap)
            together = query[rows_by_slot].transpose(1, 2).flatten(2, 3)
            prompt_keys, prompt_values = self._prompts[layer.number][:, : len(rows_by_slot), :, : places.prompt_length]
            shared = attention_part(together, prompt_keys, prompt_values, prompt_bias, spec.scale, spec.cap)
            prompt_part = [part.unflatten(2, (-1, query.shape[2]))[slot_of, :, index_in_group] for part in shared]
            outputs = join(*reply_part, *prompt_part).flatten(1, 2)
            if layer.sinks is None:
                return outputs
            logsumexp = torch.logaddexp(reply_part[1], prompt_part[1]).flatten(1)
            return join(outputs, logsumexp, torch.zeros_like(outputs), layer.sinks)

        return attend
