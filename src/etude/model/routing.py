"""The experts that a mixture's routers choose: recorded while sampling, and replayed in the update.

Two passes round differently, and a near tie then sends a token to another expert. That changes its log-prob by far
more than the rounding itself, so the update uses the sampler's choices. The routers still give the experts' weights.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

UNRECORDED = -1


class RoutingLayout(NamedTuple):
    """Says how choices are stored as bytes: for each position, for each layer with experts, `top_k` numbers."""

    layers: int
    top_k: int
    experts: int

    @property
    def _stored(self) -> str:
        return "u1" if self.experts <= 256 else "<u2"

    def encode(self, chosen: Tensor) -> list[bytes]:
        """Returns the bytes of each position of [positions, layers, top_k] choices."""
        return [position.tobytes() for position in chosen.cpu().numpy().astype(self._stored)]

    def decode(self, parts: Iterable[tuple[bytes, range]]) -> Tensor:
        """Reads some positions of each sequence's record, as [rows, layers, top_k]. A record may end before them."""
        rows = []
        for record, positions in parts:
            known = np.frombuffer(record, self._stored).reshape(-1, self.layers, self.top_k)
            known = known[positions.start : positions.stop]
            rows.append(np.full((len(positions), self.layers, self.top_k), UNRECORDED, np.int16))
            rows[-1][: len(known)] = known
        return torch.from_numpy(np.concatenate(rows))


class Choice(NamedTuple):
    """Holds one layer's routing: [rows, experts] logits, and [rows, top_k] experts."""

    logits: Tensor
    own: Tensor
    """The experts that the router ranked first in this pass."""
    used: Tensor


@dataclass
class Routing:
    """Chooses the experts in one forward pass, and remembers each layer's choice."""

    replayed: Tensor | None = None
    """The experts to use, as [rows, layers, top_k], with `UNRECORDED` where the router is to choose."""
    uses: Tensor | None = None
    """How many trajectories each row belongs to: [rows]."""
    sources: Tensor | None = None
    """If equal rows are computed once, this maps each row of the batch to its row in the pass."""
    choices: dict[int, Choice] = field(default_factory=dict)

    def choose(self, layer: int, logits: Tensor, top_k: int) -> Tensor:
        """Returns the [rows, top_k] experts for a layer. One that is recomputed keeps its first record."""
        used = own = logits.detach().topk(top_k).indices
        if self.replayed is not None:
            recorded = self.replayed[:, [*self.choices, layer].index(layer)].long()
            used = recorded.where(recorded != UNRECORDED, own)
        self.choices.setdefault(layer, Choice(logits, own, used))
        return used

    def used(self) -> Tensor:
        """Returns the experts of every row of the batch, as [rows, layers, top_k]."""
        used = torch.stack([choice.used for choice in self.choices.values()], dim=1)
        return used if self.sources is None else used[self.sources]
