"""Rows that have the same tokens behind them have the same states, so the linear layers need see only one of them.

That is a system prompt under many questions, or the opening that several replies share. Attention still sees every row.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from etude.model.decoder import Attend, Block
from etude.model.inputs import Inputs, Span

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

    def around(self, attend: Attend) -> Attend:
        def attend_to_all(block: Block, *states: Tensor) -> Tensor:
            return attend(block, *(one.index_select(0, self.sources) for one in states)).index_select(0, self.owners)

        return attend_to_all


def once_each(spans: Sequence[Span], inputs: Inputs, attend: Attend, rows: Tensor) -> tuple[Inputs, Attend, Tensor]:
    """Returns the decoder's arguments for these spans, without the rows that repeat."""
    nodes: dict[Any, int] = {}
    paths = []
    for span in spans:
        node = nodes.setdefault(span.images, len(nodes))
        path = [node := nodes.setdefault((node, token), len(nodes)) for token in span.tokens]
        paths += path[span.start :]
    sharing = Sharing.among(paths, rows.device)
    if len(sharing.owners) > _WORTHWHILE * len(paths):
        return inputs, attend, rows
    return sharing.narrowed(inputs), sharing.around(attend), sharing.sources[rows]


def rows_saved(prompts: Sequence[Span]) -> int:
    """Estimates the rows saved by these prompts' common prefix. In attention a repeated row still costs a quarter."""
    if len({span.images for span in prompts}) != 1:
        return 0
    return (len(prompts) - 1) * len(commonprefix([span.tokens for span in prompts])) * 3 // 4  # noqa: RUF071
