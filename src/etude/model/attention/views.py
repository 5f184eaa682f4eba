"""Views runs of a pack's rows as the batches that torch's attention takes."""

from collections.abc import Sequence

import torch
from torch import Tensor


class OneRun:
    """Views one run of rows as a batch of one: [1, heads, length, ...]."""

    def __init__(self, rows: range) -> None:
        self.rows = slice(rows.start, rows.stop)

    def take(self, packed: Tensor) -> Tensor:
        return packed[None, self.rows].transpose(1, 2)

    def flatten(self, batch: Tensor) -> Tensor:
        return batch[0].transpose(0, 1)


class PaddedRuns:
    """Views several runs of rows as a batch, padded with zeros on the right: [runs, heads, longest, ...]."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.shape = (len(runs), max(map(len, runs)))
        places = [index * self.shape[1] + offset for index, run in enumerate(runs) for offset in range(len(run))]
        self.rows = torch.tensor([row for run in runs for row in run], device=device)
        self._places = torch.tensor(places, device=device)

    def take(self, packed: Tensor) -> Tensor:
        batch = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[1:])
        batch.index_copy_(0, self._places, packed.index_select(0, self.rows))
        return torch.unflatten(batch, 0, self.shape).transpose(1, 2)

    def flatten(self, batch: Tensor) -> Tensor:
        return batch.transpose(1, 2).flatten(0, 1).index_select(0, self._places)
