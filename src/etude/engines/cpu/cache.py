"""The KV cache, which holds a prompt once and each reply by itself. Attention reads both parts and joins them."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from etude.engines.cpu.scheduler import Capacity, Moves
from etude.kernels.cpu.library import kernels_for
from etude.kernels.cpu.rows import with_whole_rows
from etude.model.attention.base import TreeAttention
from etude.model.attention.cpu_split import attention_part, join
from etude.model.attention.plain import causal_attention
from etude.model.decoder import Attend, Block
from etude.model.packing import Tree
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
    def __init__(self, capacity: Capacity, layers: int, heads: int, width: int, like: Tensor) -> None:
        self.capacity = capacity
        # Zeros, not empty memory: a masked NaN is still NaN.
        self._prompts = like.new_zeros(layers, 2, capacity.slots, heads, capacity.prompt_length, width)
        self._replies = like.new_zeros(layers, 2, capacity.rows, heads, capacity.reply_length, width)

    def move(self, moves: Moves, longest_reply: int) -> None:
        for source, gap in moves.rows:
            self._replies[:, :, gap, :, :longest_reply] = self._replies[:, :, source, :, :longest_reply]
        for source, gap in moves.slots:
            self._prompts[:, :, gap] = self._prompts[:, :, source]

    def copy_of_prompt(self, slot: int, length: int) -> Tensor:
        return self._prompts[:, :, slot, :, :length].clone()

    def copy_of_reply(self, row: int, length: int) -> Tensor:
        return self._replies[:, :, row, :, :length].clone()

    def restore(self, slot: int, prompt: Tensor, reply: Tensor) -> None:
        """Copies an earlier turn's prompt and reply to the start of this slot's prompt."""
        self._prompts[:, :, slot, :, : prompt.shape[3]] = prompt
        self._prompts[:, :, slot, :, prompt.shape[3] : prompt.shape[3] + reply.shape[3]] = reply

    def extending(self, slots: Sequence[int], starts: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Returns attention for the rest of prompts whose first `starts` tokens are already in their slots."""
        runs = list(pairwise(accumulate(lengths, initial=0)))

        def attend(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            outputs = []
            for slot, known, (start, stop) in zip(slots, starts, runs, strict=True):
                stores = self._prompts[block.index, :, slot : slot + 1, :, : known + stop - start]
                for store, states in zip(stores, (key, value), strict=True):
                    store[0, :, known:] = states[start:stop].transpose(0, 1)
                queries = query[None, start:stop].transpose(1, 2)
                outputs.append(
                    causal_attention(queries, stores[0], stores[1], block.scale, block.window)[0].transpose(0, 1)
                )
            return torch.cat(outputs)

        return attend

    def prefilling(self, slots: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Returns attention for whole prompts laid end to end, which also stores each in its slot."""
        runs = list(pairwise(accumulate(lengths, initial=0)))
        attention = TreeAttention([Tree(range(start, stop)) for start, stop in runs])

        def attend(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for store, states in zip(self._prompts[block.index], (key, value), strict=True):
                for slot, (start, stop) in zip(slots, runs, strict=True):
                    store[slot, :, : stop - start] = states[start:stop].transpose(0, 1)
            return attention(query, key, value, block.scale, block.window)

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
        attention, device = TreeAttention(trees), self._replies.device
        in_pack = torch.tensor([at for tree in trees for branch in tree.branches for at in branch], device=device)
        in_cache = [(reply.row, offset) for reply in replies for offset in range(reply.length)]
        rows, offsets = torch.tensor(in_cache, device=device).T

        def attend(block: Block, *states: Tensor) -> Tensor:
            query, key, value = (one.new_zeros(end, *one.shape[1:]).index_copy_(0, in_pack, one) for one in states)
            for part, packed in enumerate((key, value)):
                self._replies[block.index, part][rows, :, offsets] = states[1 + part].to(self._replies.dtype)
                for slot, length, prefix in prefixes:
                    packed[prefix] = self._prompts[block.index, part, slot, :, :length].transpose(0, 1)
            return attention(query, key, value, block.scale, block.window).index_select(0, in_pack)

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
        device = self._replies.device
        rows = torch.tensor(facts).T.contiguous().to(device)
        return DecodeMetadata(rows, torch.tensor(rows_by_slot, device=device), max(prompt_lengths), max(offsets) + 1)

    def decoding(self, places: DecodeMetadata, sharing: Sharing) -> Attend:
        """Returns attention for one new token in each row, which also stores it. It is given only the distinct rows."""
        kernels, width = kernels_for(self._replies), self._replies.shape[-1]
        if kernels is None or width % 8:
            return sharing.around(self._plain_decoding(places))
        room, facts, sources, owners = self.capacity, places.rows, sharing.sources, sharing.owners

        def attend(block: Block, *states: Tensor) -> Tensor:
            query, key, value = (with_whole_rows(one.to(self._replies.dtype)) for one in states)
            outputs = query.new_empty(query.shape)
            kernels(
                "decode",
                *(query, query.stride(0), key, key.stride(0), value, value.stride(0)),
                *(self._prompts[block.index], room.slots, room.prompt_length),
                *(self._replies[block.index], room.rows, room.reply_length),
                *(facts, sources, len(sources), owners, len(owners)),
                *(query.shape[1], key.shape[1], width, block.window or 0, float(block.scale), outputs),
            )
            return outputs

        return attend

    def _plain_decoding(self, places: DecodeMetadata) -> Attend:
        (slot_of, index_in_group, prompt_length, offset), rows_by_slot, device = (
            places.rows,
            places.rows_by_slot,
            places.rows.device,
        )
        prompts = self._prompts[:, :, : len(rows_by_slot), :, : places.prompt_length]
        replies = self._replies[:, :, : len(offset), :, : places.reply_length]
        row = torch.arange(len(offset), device=device)

        @cache
        def biases(window: int | None, heads_per_key: int) -> tuple[Tensor, Tensor]:
            reach = window or self.capacity.prompt_length + self.capacity.reply_length
            keys = torch.arange(prompts.shape[4], device=device)
            in_prompt = (keys < prompt_length[:, None]) & (keys > (prompt_length + offset - reach)[:, None])
            keys = torch.arange(replies.shape[4], device=device)
            in_reply = (keys <= offset[:, None]) & (keys > (offset - reach)[:, None])
            prompt_bias, reply_bias = (seen.logical_not().to(replies.dtype) * _UNSEEN for seen in (in_prompt, in_reply))
            return prompt_bias[rows_by_slot].repeat_interleave(heads_per_key, dim=1)[:, None], reply_bias[:, None, None]

        def attend(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            own_keys, own_values = replies[block.index]
            own_keys[row, :, offset], own_values[row, :, offset] = key, value
            # Heads that share a key head count as more queries, so that no key is ever repeated.
            query = query.unflatten(1, (key.shape[1], -1))
            prompt_bias, reply_bias = biases(block.window, query.shape[2])
            reply_part = attention_part(query, own_keys, own_values, reply_bias, block.scale)
            together = query[rows_by_slot].transpose(1, 2).flatten(2, 3)
            prompt_keys, prompt_values = prompts[block.index]
            shared = attention_part(together, prompt_keys, prompt_values, prompt_bias, block.scale)
            by_row = (part.unflatten(2, (-1, query.shape[2]))[slot_of, :, index_in_group] for part in shared)
            return join(*reply_part, *by_row).flatten(1, 2)

        return attend
