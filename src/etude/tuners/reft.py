"""ReFT: a low-rank edit to the output h of each chosen block, at every position.

With z = W h + b, R orthonormal and P free, the interventions add

    loreft  Rᵀ(z - R h)     direft    Rᵀz     consreft  Rᵀ g (b - R h)
    noreft  Pᵀ(z - P h)     nodireft  Pᵀz     lobireft  Rᵀb

Each starts by adding 0. For consreft that takes the gates g, which start closed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from etude.config.tuner import ReftConfig
from etude.errors import UserError
from etude.model.toolkit import unchanged
from etude.system.seeds import derive_seed
from etude.tuners.base import PeftFiles, Tuner, Unmergeable
from etude.tuners.targets import find_blocks

_NO_PLAIN_FORM = (
    "ReFT edits hidden states, so it can be neither merged into weights nor saved as a PEFT adapter. "
    "Load the run with Etude instead:\n\n    model, tokenizer = etude.load(RUN_DIR)\n\n"
    "or talk to it with `etude chat RUN_DIR`."
)


class Intervention(nn.Module):
    def __init__(self, width: int, config: ReftConfig, generator: torch.Generator) -> None:
        super().__init__()
        kind = config.intervention
        self._orthonormal = kind not in ("noreft", "nodireft")
        self._replaces = kind in ("loreft", "noreft", "consreft")
        self.directions = nn.Parameter(_orthonormal(torch.randn(config.rank, width, generator=generator)))
        start = self.basis().detach().clone() if self._replaces else torch.zeros(config.rank, width)
        self.source = None if kind in ("consreft", "lobireft") else nn.Parameter(start)
        self.shift = nn.Parameter(torch.zeros(config.rank))
        self.gates = nn.Parameter(torch.zeros(config.rank)) if kind == "consreft" else None

    def basis(self) -> Tensor:
        return _orthonormal(self.directions) if self._orthonormal else self.directions

    def prepared(self, store: Callable[[Tensor], Tensor] = unchanged) -> Callable[[Tensor], Tensor]:
        """Returns the edit, at the current weights, as a function of hidden states [..., width].

        Each tensor that the function reads is first passed through `store`.
        """
        basis = self.basis()
        reader = torch.zeros_like(basis) if self.source is None else self.source
        reader = reader - basis if self._replaces else reader
        writer = basis if self.gates is None else basis * self.gates[:, None]
        reader, shift, writer = map(store, (reader, self.shift, writer))

        def edit(hidden: Tensor) -> Tensor:
            with torch.autocast(hidden.device.type, enabled=False):
                wide = hidden.float()
                return (wide + (wide @ reader.T + shift) @ writer).to(hidden.dtype)

        return edit

    def hook(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        edit = self.prepared()
        return edit(output) if isinstance(output, Tensor) else (edit(output[0]), *output[1:])


def _orthonormal(rows: Tensor) -> Tensor:
    """Orthonormalises `rows` [rank, width] by Gram-Schmidt.

    That is smooth and ignores the rows' lengths, so weight decay does it no harm.
    """
    columns, triangle = torch.linalg.qr(rows.T)
    basis: Tensor = (columns * triangle.diagonal().sign()).T
    return basis.contiguous()


class Reft(Tuner):
    config: ReftConfig

    def attach(self) -> None:
        blocks, width = find_blocks(self.network, "reft"), self.network.config.get_text_config().hidden_size
        chosen = range(len(blocks)) if self.config.layers == "all" else sorted(set(self.config.layers))
        if chosen[-1] >= len(blocks):
            raise UserError(f"tuner.layers names block {chosen[-1]}, but the blocks are 0 to {len(blocks) - 1}.")
        if self.config.rank > width:
            raise UserError(f"tuner.rank is {self.config.rank}, above the model's width of {width}. Lower it.")
        for index in chosen:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "reft", index))
            edit = Intervention(width, self.config, generator).to(self.network.device)
            blocks[index].add_module("output_edit", edit)
            blocks[index].register_forward_hook(edit.hook)

    def check_mergeable(self) -> None:
        raise Unmergeable(_NO_PLAIN_FORM)

    def as_peft(self) -> PeftFiles:
        raise Unmergeable(_NO_PLAIN_FORM)
