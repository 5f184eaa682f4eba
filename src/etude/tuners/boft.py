"""BOFT: diag(s) W Rᵀ, where R rotates small blocks of the inputs. No dense R is ever formed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from etude.config.tuner import BoftConfig
from etude.errors import UserError
from etude.kernels.lazy import dense
from etude.model.adapted import AdaptedLinear
from etude.model.linear import apply_linear
from etude.model.toolkit import Map
from etude.tuners.adapters import AdapterTuner
from etude.tuners.base import PeftFiles

_DEFAULT_BLOCK_SIZE = 4
_TILE_WIDTH = 64


class BoftLinear(AdaptedLinear):
    def __init__(self, base: Any, blocks: int, dropout: float = 0.0) -> None:
        super().__init__(base)
        self.dropout = nn.Dropout(dropout) if dropout else None
        size = self.in_features // blocks
        self.boft_R = self.new_parameter(torch.zeros(blocks, size, size))
        self.boft_s = self.new_parameter(torch.ones(self.out_features))
        self._blocks_per_tile = max(n for n in range(1, max(1, _TILE_WIDTH // size) + 1) if blocks % n == 0)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._rotating(self._turns(), inputs)

    def unmerged(self, store: Map) -> Map:
        return partial(self._rotating, store(self._turns()))

    def _rotating(self, turns: Tensor, inputs: Tensor) -> Tensor:
        return self.rescaled(apply_linear(self.base, _turned(inputs, turns.to(inputs.dtype))), self.boft_s)

    def merged(self) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(self.boft_s.device.type, enabled=False):
            return _turned(dense(self.base_weight.float()), self._turns().mT) * self.boft_s[:, None], self.base.bias

    def _turns(self) -> Tensor:
        """Returns R - I as block-diagonal tiles [tiles, width, width], wide enough to multiply fast.

        Unlike R, this difference keeps its precision when the rotation is small.
        """
        skew = (self.boft_R - self.boft_R.mT) / 2
        identity = torch.eye(skew.shape[-1], device=skew.device)
        # This is the Cayley transform (I + S)⁻¹ (I - S), minus I. I + S is never singular, so the check, which would
        # synchronise with the GPU, is skipped.
        blocks = torch.linalg.solve_ex(identity + skew, -2 * skew).result
        if self.dropout:  # a dropped block does not rotate, and the others are not scaled up to compensate
            blocks = blocks * self.dropout(blocks.new_ones(len(blocks), 1, 1)).sign()
        diagonal = torch.eye(self._blocks_per_tile, device=skew.device)[:, None, :, None]
        tiles: Tensor = blocks.unflatten(0, (-1, self._blocks_per_tile))[:, :, :, None] * diagonal
        return tiles.flatten(3).flatten(1, 2)


def _turned(rows: Tensor, turns: Tensor) -> Tensor:
    """Returns rows @ (I + turns), where `turns` holds the tiles of a block-diagonal matrix."""
    by_tile = rows.reshape(-1, *turns.shape[:2]).transpose(0, 1)
    return rows + (by_tile @ turns).transpose(0, 1).reshape(rows.shape).to(rows.dtype)


class Boft(AdapterTuner[BoftLinear]):
    config: BoftConfig

    def adapt(self, name: str, base: Any, generator: torch.Generator) -> BoftLinear:
        width, count, size = AdaptedLinear(base).in_features, self.config.block_num, self._block_size
        key, divisor = ("block_num", count) if count else ("block_size", size)
        if width % divisor or count == width:
            raise UserError(f"tuner.{key} is {divisor}, which does not cut the {width} inputs of {name} into blocks.")
        return BoftLinear(base, count or width // size, self.config.dropout)

    def as_peft(self) -> PeftFiles:
        if any(layer.transposed for layer in self.layers.values()):
            raise UserError("PEFT has no BOFT for this model's transposed layers. Export it without --adapter.")
        count = self.config.block_num or 0
        config = {"peft_type": "BOFT", "boft_block_num": count, "boft_block_size": 0 if count else self._block_size}
        layers = self.layers.items()
        return self.peft_files(config, {n: {"boft_R": m.boft_R[None], "boft_s": m.boft_s[:, None]} for n, m in layers})

    @property
    def _block_size(self) -> int:
        return self.config.block_size or _DEFAULT_BLOCK_SIZE
