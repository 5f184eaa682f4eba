"""The rotary embedding of each layer, from the model's own module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.inputs import Rotary
from etude.model.architectures import architecture_of


class RotaryKind(NamedTuple):
    """Names a rotary embedding that several layers share."""

    arguments: tuple[str, ...]
    pairs: int
    """Half of a head's width. Pairs past those that the model gives frequencies for are turned by 0."""

    def setting(self, network: Any, name: str) -> Any:
        """Returns the module's `inv_freq` or `attention_scaling` for this kind."""
        return getattr(network.get_decoder().rotary_emb, "_".join((*self.arguments, name)))

    def padded(self, table: Tensor, value: float) -> Tensor:
        missing = self.pairs - table.shape[-1]
        return functional.pad(table, (0, missing), value=value) if missing else table.contiguous()


def rotary_kinds(network: Any) -> list[RotaryKind | None]:
    """Returns each layer's kind, which is None for a layer that has no attention."""
    family = architecture_of(network)
    return [
        RotaryKind(family.rotary_emb_args(index), layer.self_attn.head_dim // 2) if family.attends(layer) else None
        for index, layer in enumerate(network.get_decoder().layers)
    ]


def rotary_of(network: Any, kind: RotaryKind, positions: Tensor) -> Rotary:
    """Takes [rows] positions, or [axes, rows]."""
    like, turning = positions.new_empty(0, dtype=torch.float32), len(kind.setting(network, "inv_freq"))
    cos, sin = network.get_decoder().rotary_emb(like, positions.unsqueeze(-2), *kind.arguments)
    return Rotary(kind.padded(cos[0, :, :turning], 1), kind.padded(sin[0, :, :turning], 0))


def rotary_of_each_layer(network: Any, positions: Tensor) -> list[Rotary | None]:
    kinds = rotary_kinds(network)
    made = {kind: kind and rotary_of(network, kind, positions) for kind in dict.fromkeys(kinds)}
    return [made[kind] for kind in kinds]


def longest_with_fixed_frequencies(config: Any) -> int | None:
    """Returns the length past which a model's rotary frequencies change, or None if they never do."""
    text = config.get_text_config()
    settings = text.rope_parameters
    if settings.get("rope_type") == "longrope":
        return int(settings["original_max_position_embeddings"])
    return 0 if any(f"'{kind}'" in str(settings) for kind in ("dynamic", "longrope")) else None
