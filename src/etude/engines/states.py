"""The states of a model's recurrent layers while sampling, which take the place of those layers' keys and values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from etude.kernels.inputs import upload
from etude.model.recurrent.base import Recur, Segments, StatefulOp

FRESH = 0
"""The entry that holds the states before any token. It is never written."""


def state_bytes(stateful: Sequence[StatefulOp]) -> int:
    """Returns the size of one sequence's states."""
    return sum(math.prod(op.shape) for op in stateful) * torch.float32.itemsize


class StateStore:
    """Holds the states of several sequences, each in a numbered entry. Without recurrent layers it is empty."""

    def __init__(self, stateful: Sequence[StatefulOp], entries: int, device: torch.device) -> None:
        self._states = {op.key: torch.zeros(entries, *op.shape, device=device) for op in stateful}
        self._device = device

    def __bool__(self) -> bool:
        return bool(self._states)

    def copy(self, source: int, target: int) -> None:
        self.write(target, [states[source] for states in self._states.values()])

    def read(self, entry: int) -> list[Tensor]:
        return [states[entry].clone() for states in self._states.values()]

    def write(self, entry: int, values: Sequence[Tensor]) -> None:
        if values:
            torch._foreach_copy_([states[entry] for states in self._states.values()], list(values))

    def scanning(self, reads: Sequence[int], writes: Sequence[int], lengths: Sequence[int]) -> Recur:
        """Returns the recurrence for runs of tokens laid end to end, each from one entry and into another."""
        segments = Segments(lengths, self._device)
        entries = list(upload([reads, writes], self._device)) if self else []

        def scan(op: StatefulOp, *inputs: Tensor) -> Tensor:
            outputs, last = op.scan(segments, self._states[op.key].index_select(0, entries[0]), *inputs)
            self._states[op.key].index_copy_(0, entries[1], last)
            return outputs

        return scan

    def stepping(self, reads: Tensor, writes: Tensor) -> Recur:
        """Returns the recurrence for one new token in each row. Both arguments are [rows]."""
        return lambda op, *inputs: op.step(self._states[op.key], reads, writes, *inputs)
