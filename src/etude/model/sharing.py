"""Rows that have the same tokens behind them have the same states, so the linear layers need see only one of them.

That is a system prompt under many questions, or the opening that several replies share. Attention still sees every row.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from etude.model.decoder import Attend
from etude.model.inputs import Inputs, Span
from etude.model.toolkit import PassState

_WORTHWHILE = 0.97


@dataclass(frozen=True)
class Sharing:
    owners: Tensor
    """Maps each distinct row to the first row that is like it: [distinct rows]."""
    sources: Tensor
    """Maps each row to its distinct row: [rows]."""

    @classmethod
    def among(cls, keys: Iterable[Hashable], device: torch.device) -> "Sharing":
        numbers: dict[Hashable, int] = {}
        owners: list[int] = []
        sources = []
        for row, key in enumerate(keys):
            if key not in numbers:
                numbers[key] = len(owners)
                owners.append(row)
            sources.append(numbers[key])
        return cls(torch.tensor(owners, device=device), torch.tensor(sources, device=device))

    def narrowed(self, inputs: Inputs) -> Inputs:
        tokens, positions = inputs.tokens[self.owners], inputs.positions[..., self.owners]
        if inputs.image_rows is None or inputs.image_states is None:
            return Inputs(tokens, positions)
        rows = self.sources[inputs.image_rows]
        first = self.owners[rows] == inputs.image_rows
        return Inputs(tokens, positions, rows[first], inputs.image_states[:, first])

    def around(self, mix: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wraps an `Attend` or a `Recur`, which is then given every row, to take and return the distinct ones."""

        def mix_all(layer: Any, *states: Tensor) -> Tensor:
            return mix(layer, *(one.index_select(0, self.sources) for one in states)).index_select(0, self.owners)

        return mix_all

    def narrow(self, state: PassState) -> PassState:
        """Makes the state of a pass over all the rows serve a pass over the distinct ones, in place."""
        routing, state.recur = state.routing, self.around(state.recur)
        routing.sources = self.sources
        if routing.replayed is not None:
            routing.replayed = routing.replayed[self.owners]
        if routing.uses is not None:
            routing.uses = routing.uses.new_zeros(len(self.owners)).index_add_(0, self.sources, routing.uses)
        return state


def once_each(
    spans: Sequence[Span], inputs: Inputs, attend: Attend, rows: Tensor, state: PassState
) -> tuple[Inputs, Attend, Tensor, PassState]:
    """Returns the decoder's arguments for these spans, without the rows that repeat."""
    nodes: dict[Any, int] = {}
    paths = []
    for span in spans:
        node = nodes.setdefault(span.images, len(nodes))
        path = [node := nodes.setdefault((node, token), len(nodes)) for token in span.tokens]
        paths += path[span.start :]
    sharing = Sharing.among(paths, rows.device)
    if len(sharing.owners) > _WORTHWHILE * len(paths):
        return inputs, attend, rows, state
    return sharing.narrowed(inputs), sharing.around(attend), sharing.sources[rows], sharing.narrow(state)


def rows_saved(prompts: Sequence[Span]) -> int:
    """Estimates the rows saved by these prompts' common prefix. In attention a repeated row still costs a quarter."""
    if len({span.images for span in prompts}) != 1:
        return 0
    return (len(prompts) - 1) * len(commonprefix([span.tokens for span in prompts])) * 3 // 4  # noqa: RUF071
