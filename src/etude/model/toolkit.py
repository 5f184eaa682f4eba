"""What lets one piece of a layer serve the trainer and the sampler, on a CPU and on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor, nn

from etude.kernels.inputs import Norm
from etude.kernels.ops import Ops
from etude.model.recurrent.base import Recur
from etude.model.routing import Routing

Map: TypeAlias = Callable[[Tensor], Tensor]


def unchanged(hidden: Tensor) -> Tensor:
    return hidden


@dataclass(frozen=True)
class Toolkit:
    """Turns modules and weights into functions, in the way that suits one device and one use."""

    ops: Ops
    linear: Callable[[Sequence[nn.Module]], Callable[[Tensor], Sequence[Tensor]]]
    """Takes linear layers that read the same input, and returns a function that gives the output of each."""
    norm: Callable[[Norm], Map]
    """Returns a function that norms the last dimension."""
    embedding: Callable[[nn.Module], Map]
    store: Map = unchanged
    """Returns the tensor to use in place of a weight that the three functions above do not cover, such as a bias.

    The GPU's sampler copies the weight into a buffer whose address never changes, as a CUDA graph needs.
    The trainer uses the weight itself.
    """
    store_experts: Map = unchanged
    """Does the same for the experts' [experts, ...] weights, which a sampler casts to its precision."""


@dataclass
class PassState:
    """Holds what the layers of one forward pass share, besides the hidden states."""

    recur: Recur
    routing: Routing = field(default_factory=Routing)
    per_layer_embeddings: Sequence[Tensor] = ()
    """A [tokens, width] input for each layer, in a family that embeds its tokens for every layer."""
    shared_keys: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Keys and values that later layers reuse, by the type of layer."""
    mlp_tokens: int | None = None
    """If set, an MLP takes at most this many tokens at a time."""
