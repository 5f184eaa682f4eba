"""Full fine-tuning: every weight trains, apart from the frozen parts of a vision-language model."""

from collections.abc import Collection
from typing import Any

from torch import nn

from etude.config.tuner import FullConfig
from etude.errors import UserError
from etude.kernels.lazy import assign
from etude.kernels.quantized import Quantized
from etude.model.vision.parts import parts_of
from etude.tuners.base import Tuner


class Full(Tuner):
    config: FullConfig
    adds_adapters = False

    def attach(self) -> None:
        train_parts(self.network, self.config.trained_parts)


def modules_in(network: Any, parts: Collection[str]) -> dict[str, Any]:
    part_of = parts_of(network)
    found = {name: module for name, module in network.named_modules() if part_of[module] in parts}
    if not found:
        raise UserError("tuner.freeze_llm leaves nothing to train, since this model has no vision encoder.")
    return found


def train_parts(network: Any, parts: Collection[str]) -> None:
    for module in modules_in(network, parts).values():
        train_fully(module, recurse=False)


def train_fully(module: nn.Module, *, recurse: bool = True) -> None:
    """Makes a module's weights trainable, and stores them in float32, since small steps round away in bfloat16.

    Activations keep the run's precision.
    """
    for parameter in module.parameters(recurse):
        values = parameter.data.float()  # if it is still in its file, it stays there until it is sharded
        assign(parameter, values.read().contiguous() if isinstance(values, Quantized) else values)
        parameter.requires_grad_(True)
