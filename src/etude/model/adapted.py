"""A linear layer with something learned on top, which can also be written as one plain weight."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from etude.kernels.lazy import LazyWeight
from etude.model.deferred import Deferred

LINEAR_TYPES = (nn.Linear, Conv1D)


class LowRank(NamedTuple):
    """The update `multiplier x up @ down`, with `up` of [outputs, rank] and `down` of [rank, inputs]."""

    up: Tensor
    down: Tensor
    multiplier: float


class AdaptedLinear(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.transposed = isinstance(base, Conv1D)  # GPT-2 stores [in, out]
        self.out_features, self.in_features = self.base_weight.shape

    @property
    def base_weight(self) -> Tensor:
        """The frozen weight, as [outputs, inputs]."""
        weight: Tensor = self.base.weight
        return weight.T if self.transposed else weight

    def merged(self) -> tuple[Tensor, Tensor | None]:
        """Returns the merged [outputs, inputs] weight in float32, and the bias. The base is never written to."""
        raise NotImplementedError

    def low_rank(self) -> LowRank | None:
        """Returns the layer's update, if all that the layer now does is to add that to the base."""
        return None

    def unmerged(self, store: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Returns the layer as it is now, for a sampler that has no merged copy. This serves if `low_rank` does not.

        What does not depend on the inputs may be computed once, and must then be passed through `store`.
        """
        return self

    @property
    def weight(self) -> Tensor:
        """The merged weight, for model code that reads a layer's weight instead of calling the layer."""
        return self.merged()[0].T if self.transposed else self.merged()[0]

    @property
    def bias(self) -> Tensor | None:
        return None if self.base.bias is None else self.merged()[1]

    def new_parameter(self, values: Tensor) -> nn.Parameter:
        return nn.Parameter(values.to(self.base.weight.device))

    def rescaled(self, outputs: Tensor, factors: Tensor) -> Tensor:
        """Multiplies all but the bias by `factors`. It adds (factor - 1) x output, since bfloat16 rounds 1.001 to 1."""
        unbiased = outputs if self.base.bias is None else outputs - self.base.bias.to(outputs.dtype)
        return torch.addcmul(outputs, unbiased, (factors - 1).to(outputs.dtype))


def plain_weights(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.merged() if isinstance(layer, AdaptedLinear) else (layer.weight, layer.bias)


def joined_bias(parts: Sequence[tuple[Tensor, Tensor | None]], dtype: torch.dtype) -> Tensor | None:
    """Returns the bias of several layers side by side, from their weights and biases. It is None if none has one."""
    if all(bias is None for _, bias in parts):
        return None
    return torch.cat([weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in parts]).to(dtype)


@torch.no_grad()
def merge_adapted(network: Any) -> None:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, AdaptedLinear):
            network.set_submodule(name, with_merged(layer, {"weight": partial(getattr, layer, "weight")}))
    record_tying(network)


def with_merged(adapted: Any, merges: Mapping[str, Callable[[], Tensor]]) -> Any:
    """Returns a copy of an adapted module's base, in which `merges` make the weights of those names.

    A quantised weight is merged anew whenever it is read. Quantising the sum would round a small update away.
    """
    plain = copy.copy(adapted.base)
    plain._parameters = dict(plain._parameters)
    for name, merge in merges.items():
        old = getattr(plain, name)
        new = Deferred.computed(merge, old, torch.float32) if isinstance(old, LazyWeight) else merge().contiguous()
        setattr(plain, name, nn.Parameter(new, requires_grad=False))  # a new tensor, as the old one may be tied
    return plain


def record_tying(network: Any) -> None:
    """Makes the config say whether the head is tied to the embeddings, since loading goes by that.

    A merge can part them, and PEFT's can also mark them as parted when they are not.
    """
    tied = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    configs = (network.config, network.config.get_text_config())
    if tied != any(getattr(config, "tie_word_embeddings", False) for config in configs):
        for config in configs:
            config.tie_word_embeddings = tied
