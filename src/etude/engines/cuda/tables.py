"""All that the host tells the device about a burst of decoding steps, in one buffer that is sent in one copy."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.engines.cuda.pages import PADDING_PAGE
from etude.engines.cuda.scheduler import BURST, PagedSequence
from etude.kernels.inputs import PAGE_SIZE

_BATCH_SIZES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
_FEWEST_GROUPS = 32
_ALIGNMENT = 16


class StepShape(NamedTuple):
    """What a recorded step is fixed to. Sizes are rounded up, so that a run needs few graphs."""

    rows: int
    groups: int
    cuts: bool


class Tables(NamedTuple):
    """Tensors on the device, or the NumPy arrays that are copied to them."""

    step: Any
    """[1]: which step of the burst is next. The device counts it up."""
    state_slots: Any
    """[rows]"""
    own_start: Any
    """[rows], as in `DecodeBatch`."""
    groups: Any
    """[rows, 4], as in `DecodeBatch`."""
    settings: Any
    """[rows, 4], as in `SamplingBatch`."""
    by_step: Any
    """[BURST, 4, rows]: the new token's position, its cache slot, the own length, and the bits of a float32 uniform."""
    page_table: Any


def padded_rows(rows: int) -> int:
    return next((size for size in _BATCH_SIZES if size >= rows), math.ceil(rows / 64) * 64)


class DecodeTables:
    def __init__(self, max_batch: int, pages: int, rows_per_group: int, device: torch.device) -> None:
        rows, self._rows_per_group = padded_rows(max_batch), rows_per_group
        layout = [
            *(((1,), torch.int64), ((rows,), torch.int64), ((rows,), torch.int32), ((rows, 4), torch.int32)),
            *(((rows, 4), torch.float32), ((BURST, 4, rows), torch.int32), ((pages,), torch.int32)),
        ]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layout]
        *self._starts, total = accumulate((math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        self._host_bytes = torch.zeros(total, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device_bytes = torch.zeros(total, dtype=torch.uint8, device=device)

        def views(buffer: Tensor) -> list[Tensor]:
            places = zip(self._starts, sizes, layout, strict=True)
            return [buffer[start : start + size].view(dtype).view(shape) for start, size, (shape, dtype) in places]

        self._host = Tables(*(view.numpy() for view in views(self._host_bytes)))
        self.device = Tables(*views(self._device_bytes))

    def send(self, rows: list[PagedSequence], steps: int) -> StepShape:
        """Describes the next `steps` steps of `rows`, and takes a random number from each row's generator for each.

        The copy is not waited for, so the burst's results must be read before this is called again.
        """
        host, count, padded = self._host, len(rows), padded_rows(len(rows))
        pages, own_start, groups = self._lay_out_pages(rows, padded)
        samplings = [row.reply.request.sampling for row in rows]
        self._host_bytes[: self._starts[-1]] = 0
        host.page_table[: len(pages)], host.own_start[:count], host.groups[: len(groups)] = pages, own_start, groups
        host.state_slots[:count] = [row.slot for row in rows]
        host.settings[:count] = [(one.temperature, one.top_k or 0, one.top_p, one.min_p) for one in samplings]
        host.settings[host.settings[:, 0] == 0] = (0, 0, 1, 0)  # a greedy row needs no cut, and padding is greedy

        facts = np.array([(row.own_length, row.reply.tokens_left, row.prefix.next_position) for row in rows]).T
        ahead = np.arange(steps)[:, None]
        offsets = facts[0] + np.minimum(ahead, facts[1] - 1)
        slots = host.page_table[host.own_start[:count] + offsets // PAGE_SIZE] * PAGE_SIZE + offsets % PAGE_SIZE
        uniforms = np.array([[row.reply.rng.random() for _ in range(steps)] for row in rows], np.float32).T
        host.by_step[:, 2] = 1
        host.by_step[:steps, :, :count] = np.stack(
            [facts[2] + offsets, np.where(ahead < facts[1], slots, PADDING_PAGE), offsets + 1, uniforms.view(np.int32)],
            1,
        )

        used = self._starts[-1] + 4 * len(pages)
        self._device_bytes[:used].copy_(self._host_bytes[:used], non_blocking=True)
        most_groups = min(padded, max(_FEWEST_GROUPS, 1 << (len(groups) - 1).bit_length()))
        return StepShape(padded, most_groups, bool((host.settings[:, 1:] != (0, 1, 0)).any()))

    def _lay_out_pages(self, rows: list[PagedSequence], padded: int) -> tuple[list[int], list[int], list[list[int]]]:
        """Returns the page table, where each row's own pages begin in it, and the groups."""
        pages, own_start, most = [PADDING_PAGE], [], self._rows_per_group
        groups: list[list[int]] = []
        for index, row in enumerate(rows):
            if index == 0 or row.prefix is not rows[index - 1].prefix:
                groups.append([index, 0, len(pages), len(row.prefix.tokens)])
                pages += row.prefix.pages
            elif groups[-1][1] == most:
                groups.append([index, 0, *groups[-1][2:]])
            groups[-1][1] += 1
            own_start.append(len(pages))
            pages += row.pages
        groups += [[first, min(most, padded - first), 0, 0] for first in range(len(rows), padded, most)]
        return pages, own_start, groups
