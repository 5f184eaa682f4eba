"""The settings under which a model's own forward pass is run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.model.backend import Backend, matmul_dtype
from etude.model.recompute import Recompute


def decoder_layers(network: Any) -> Any:
    """Returns the module list that holds a model's decoder layers, or None if there is none."""
    depth = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    lists = (module for module in network.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next((layers for layers in lists if len(layers) == depth), None)


@contextmanager
def running_own_code(network: Any, backend: Backend, *, recompute: Recompute) -> Iterator[None]:
    """Runs the model's own code in the backend's precision, even where weights are float32 for training.

    transformers' own switch for recomputing layers works only in training mode, which would turn dropout on.
    """
    device, dtype = backend.device, backend.dtype
    mixed = len({parameter.dtype for parameter in network.parameters()}) > 1
    narrow = dtype != torch.float32 and (mixed or matmul_dtype(device, dtype) == dtype)
    wanted = recompute.layers and torch.is_grad_enabled()
    layers: list[Any] = [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)] if wanted else []
    for layer in layers:
        layer.forward = recompute(layer.forward)
    head = network.get_output_embeddings()
    try:
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=narrow, cache_enabled=False),
            nullcontext() if head is None else head.register_forward_pre_hook(_contiguous),
        ):
            yield
    finally:
        for layer in layers:
            del layer.forward


def _contiguous(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Given a slice of each row's states, torch would multiply row by row, with a copy of the head for each."""
    return tuple(one.contiguous() for one in inputs)
