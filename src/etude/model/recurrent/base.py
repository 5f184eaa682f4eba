"""What an operation with a state is, and the runs of tokens that it scans."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


class Segments:
    """Runs of tokens laid end to end, each of which goes on from a given state."""

    def __init__(self, lengths: Sequence[int], device: torch.device, origins: Sequence[int] | None = None) -> None:
        """`origins` says which of the given states each run starts from. By default, they are in the runs' order."""
        self.origins = np.arange(len(lengths)) if origins is None else np.array(origins)
        self.lengths, self.device = np.array(lengths), device
        self.starts = self.lengths.cumsum() - self.lengths
        self._tables: dict[Any, Any] = {}

    def table(self, build: Callable[..., T], *settings: int) -> T:
        """Returns `build(self, *settings)`, which is computed once for all the layers of a pass."""
        if (build, settings) not in self._tables:
            self._tables[build, settings] = build(self, *settings)
        found: T = self._tables[build, settings]
        return found

    def places(self) -> tuple[Any, Any]:
        """Returns each row's run, and its offset within that, as arrays."""
        runs = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return runs, np.arange(len(runs)) - self.starts[runs]


class StatefulOp(Protocol):
    """An operation whose inputs and output have a row for each token. Its state is float32, and starts at 0."""

    key: tuple[int, str]
    """Its layer's index, and a name within the layer."""
    shape: tuple[int, ...]
    """The shape of one sequence's state."""

    def scan(self, segments: Segments, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Runs each segment from its origin in `states`. Returns the outputs and the last states, with gradients."""

    def step(self, states: Tensor, reads: Tensor, writes: Tensor, *inputs: Tensor) -> Tensor:
        """Runs one token for each row, from its entry of `reads` in `states`, and stores the new state at `writes`."""


Recur: TypeAlias = Callable[..., Tensor]
"""Takes a `StatefulOp` and its inputs, and runs it from the right state for each row."""


class RecurrentMixer(Protocol):
    """What a recurrent layer does between its input projections and its output projection."""

    stateful: Sequence[StatefulOp]

    def __call__(self, projected: Sequence[Tensor], recur: Recur) -> Tensor: ...
