"""What a run will need in memory, from the model's config and a count of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from etude.kernels.quantized import BYTES_PER_VALUE
from etude.model.backend import Backend, matmul_dtype
from etude.model.decoder import RECURRENT_LAYER_TYPES
from etude.model.published import Scheme
from etude.model.quantization import quantizable
from etude.model.recompute import Recompute, mlp_tokens

GB = 2**30
PREFILL_TOKENS = 8192
"""The most that the CUDA engine prefills in one pass, unless one prompt has more."""
FLOAT32 = 4


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes that each token takes in the cache, and in a training pass."""

    cache: int
    activations: int
    state: int = 0
    """The bytes of one sequence's recurrent states, whatever its length."""
    mlp: int = 0
    """What each of a recomputed pass's first `mlp_tokens` tokens takes besides."""
    mlp_tokens: int = 0
    offloaded: int = 0
    """What each token takes in main memory, if activations are moved there."""

    def of_a_pass(self, tokens: int) -> int:
        return tokens * self.activations + min(tokens, self.mlp_tokens) * self.mlp

    def tokens_in(self, room: int) -> int:
        """Returns the most tokens that a pass can have in so many bytes."""
        return max(room // (self.activations + self.mlp), (room - self.mlp_tokens * self.mlp) // self.activations)


@dataclass(frozen=True)
class Parameters:
    total: int
    trainable: int
    active: int
    """How many are trainable in any one step, which for LISA is fewer than in the whole run."""
    in_adapters: bool
    """Whether the trainable parameters are those of adapters, which are never sharded."""
    frozen_in_linears: int
    """How many lie in the language model's frozen linear layers, apart from its head."""
    frozen_in_experts: int
    frozen_in_head: int
    largest_linear: int

    def quantized(self, scheme: Scheme | None) -> tuple[int, float]:
        """Returns how many of the parameters a format holds, and the bytes that each of them takes."""
        if scheme is None:
            return 0, 0.0
        number = self.frozen_in_experts + (0 if scheme.name == "MXFP4" else self.frozen_in_linears)
        return number, BYTES_PER_VALUE.get(scheme.name, scheme.bytes_per_value)

    def frozen_bytes(self, scheme: Scheme | None, dtype: torch.dtype) -> int:
        """Returns the size of the frozen parameters. Those that the format does not hold are in `dtype`."""
        number, size = self.quantized(scheme)
        return (self.total - self.trainable - number) * dtype.itemsize + int(number * size)


def count_parameters(network: Any, begin_step: Callable[[], None], *, in_adapters: bool) -> Parameters:
    """Counts the parameters, before and after `begin_step`, which may freeze some for that step."""

    def requiring_gradients() -> int:
        return sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)

    total, trainable = sum(parameter.numel() for parameter in network.parameters()), requiring_gradients()
    linears, stacks = ([one.numel() for one in quantizable(network) if one.dim() == dim] for dim in (2, 3))
    head = sum(one.numel() for one in network.get_output_embeddings().parameters() if not one.requires_grad)
    begin_step()
    frozen = (sum(linears), sum(stacks), head, max(linears, default=0))
    return Parameters(total, trainable, requiring_gradients(), in_adapters, *frozen)


@dataclass(frozen=True)
class Estimate:
    """Holds a run's needs in bytes. Sampling and the update take turns, so only the larger counts towards the peak."""

    weights: int
    training_state: int
    sampling: int
    update: int
    libraries: int
    """What Python, torch and the tokenizer take. On a GPU, that is in main memory, and is not counted."""
    offloaded: int = 0
    """The activations that a GPU keeps in main memory."""

    @property
    def peak(self) -> int:
        return self.libraries + self.weights + self.training_state + max(self.sampling, self.update)


def footprint(
    architecture: Any, backend: Backend, *, fast: bool, recompute: Recompute, adapted: bool = False
) -> Footprint:
    """`adapted` means that the linear layers have low-rank adapters, whose inputs the CPU's pass does not keep."""
    text, size = architecture.get_text_config(), backend.dtype.itemsize
    layers, width = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1024)
    inner = _first_number(text, "intermediate_size", default=4 * width)
    if top_k := _first_number(text, "num_experts_per_tok", default=0):
        inner = top_k * _first_number(text, "moe_intermediate_size", default=inner)
        inner += _first_number(text, "shared_expert_intermediate_size", default=0)
    heads = _first_number(text, "num_attention_heads", default=1)
    head_dim = _first_number(text, "head_dim", default=width // heads)
    query_width, key_width = heads * head_dim, _first_number(text, "num_key_value_heads", default=heads) * head_dim
    # Each path has what a layer keeps around its attention and in its MLP, what the backward pass of one layer adds to
    # each, and the number of tensors in a layer's input.
    if not fast:  # the projections' inputs and outputs, and each norm's in float32
        kept, mlp, terms = (4 * width + 2 * key_width) * size + 4 * width * FLOAT32, 4 * inner * size, 1
        working, working_mlp = kept, mlp
    elif backend.device.type == "cuda":  # two sums and their norms, qkv before and after its norm, and the attention
        kept, mlp = (4 * width + 3 * query_width + 4 * key_width) * size, 3 * inner * size
        working, working_mlp, terms = kept, mlp, 1 if recompute.offload else 2
    else:
        kept = ((2 if adapted else 4) * width + 2 * query_width + 2 * key_width) * size
        mlp, terms = (2 if adapted else 3) * inner * size, 1
        working, working_mlp = (4 * width + 4 * query_width) * size + 8 * key_width * FLOAT32, 4 * inner * size
    head = 2 * width * FLOAT32 if fast else 3 * text.vocab_size * FLOAT32
    recurrent = sum(kind in RECURRENT_LAYER_TYPES for kind in getattr(text, "layer_types", None) or ()) * fast
    cache = 2 * (layers - recurrent) * key_width * matmul_dtype(backend.device, backend.dtype).itemsize
    state = recurrent and recurrent * _state_size(text) * FLOAT32
    if not recompute.layers:
        return Footprint(cache, layers * (kept + mlp) + working + working_mlp + head, state)
    inputs, rows = layers * terms * width * size, mlp_tokens(backend.device) if fast and not top_k else 1 << 40
    on_device = kept + working + head + (0 if recompute.offload else inputs)
    return Footprint(cache, on_device, state, mlp + working_mlp, rows, inputs if recompute.offload else 0)


def _state_size(text: Any) -> int:
    """Returns how many numbers a recurrent layer carries: a convolution's inputs, and any delta rule's matrices."""
    if not hasattr(text, "linear_key_head_dim"):
        return int((text.conv_L_cache - 1) * text.hidden_size)
    values = text.linear_num_value_heads * text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim + values
    return int((text.linear_conv_kernel_dim - 1) * channels + text.linear_key_head_dim * values)


def _first_number(config: Any, name: str, default: int) -> int:
    """Returns a size from the config. Some families leave it out, and some give one for each layer."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return max(_first_number(layer, name, default) for layer in config.per_layer_config)
    value = getattr(config, name, None) or default
    return int(max(value) if isinstance(value, list | tuple) else value)
