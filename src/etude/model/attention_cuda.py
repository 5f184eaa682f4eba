"""A whole pack's attention in one fused kernel, which skips the blocks that no query sees and never copies a stem."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from etude.model.packing import Tree

log = logging.getLogger("etude")


def tree_mask(trees: Sequence[Tree], window: int | None, device: torch.device) -> Callable[..., Tensor]:
    """Whether a query's row sees a key's, in FlexAttention's form."""
    facts = [
        (tree.stem.start, tree.stem.stop, run.start, row - run.start + (0 if run is tree.stem else len(tree.stem)))
        for tree in trees
        for run in (tree.stem, *tree.branches)
        for row in run
    ]
    stem_start, stem_stop, run_start, position = (
        column.contiguous() for column in torch.tensor(facts, device=device).T
    )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_stem = (key >= stem_start[query]) & (key < stem_stop[query])
        seen: Tensor = (key <= query) & (in_stem | (key >= run_start[query]))
        return seen if window is None else torch.logical_and(seen, position[query] - position[key] < window)

    return sees


class FusedAttention:
    """Made once for a pack."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._trees = trees
        self._masks: dict[int | None, Any] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.flex_attention import create_block_mask

        if window not in self._masks:
            sees = tree_mask(self._trees, window, query.device)
            self._masks[window] = create_block_mask(sees, None, None, len(query), len(query), query.device)
        heads = (states.transpose(0, 1)[None].contiguous() for states in (query, key, value))
        output: Tensor = _kernel()(*heads, block_mask=self._masks[window], scale=scale, enable_gqa=True)
        return output[0].transpose(0, 1)


@cache
def _kernel() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)


@cache
def fused_attention_works(
    plain: Callable[..., Tensor], heads: int, key_heads: int, width: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """It needs Triton and a compiler, so it is first tried against `plain`, forwards and backwards."""
    trees = [Tree(range(150), (range(150, 290), range(290, 300))), Tree(range(300, 333))]
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)  # from a layer that is recomputed
    try:
        with torch.inference_mode(False), torch.enable_grad(), apart:
            generator = torch.Generator().manual_seed(0)
            inputs = [torch.randn(333, count, width, generator=generator) for count in (heads, key_heads, key_heads)]
            inputs = [states.to(device, dtype).requires_grad_() for states in inputs]
            (query, key, value), scale = inputs, width**-0.5
            outputs = FusedAttention(trees)(query, key, value, scale, None), plain(*inputs, trees, scale, None)
            found, wanted = ((output, *torch.autograd.grad(output.square().sum(), inputs)) for output in outputs)
            for ours, theirs in zip(found, wanted, strict=True):
                if not (ours - theirs).float().norm() < 0.05 * theirs.float().norm():
                    raise ValueError("it differs from plain attention")
    except Exception as error:  # the compiler has many kinds
        log.warning(f"Attention takes its slower kernel, as the fused one does not work here: {str(error)[:200]}")
        return False
    return True
