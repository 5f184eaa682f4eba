"""What a run will need in memory, from the model's config alone, and the budgets that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from etude.model.backend import Backend, matmul_dtype
from etude.model.decoder import RECURRENT_LAYER_TYPES
from etude.model.experts import is_experts

GB = 2**30
PREFILL_TOKENS = 8192
"""The most that the CUDA engine prefills in one pass, unless one prompt has more."""
_FLOAT32 = 4
_USABLE_SHARE = 0.9
"""The rest of a card's memory is left for CUDA itself and for the allocator's gaps."""
_USABLE_SHARE_IF_SHARDED = 0.75
"""Gathered layers and NCCL need room too, and a sharded update that runs out of memory cannot be tried again."""


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes that each token takes in the cache, and in a training pass."""

    cache: int
    activations: int
    state: int = 0
    """The bytes of one sequence's recurrent states, whatever its length."""


@dataclass(frozen=True)
class Parameters:
    total: int
    trainable: int
    active: int
    """How many are trainable in any one step, which for LISA is fewer than in the whole run."""
    in_adapters: bool
    """Whether the trainable parameters are those of adapters, which are never sharded."""
    frozen_in_experts: int = 0
    """How many lie in frozen stacks of experts, which the sampler reads without a copy."""


@dataclass(frozen=True)
class Estimate:
    """Holds a run's needs in bytes. Sampling and the update take turns, so only the larger counts towards the peak."""

    weights: int
    training_state: int
    sampling: int
    update: int

    @property
    def peak(self) -> int:
        return self.weights + self.training_state + max(self.sampling, self.update)


def count_parameters(network: Any, begin_step: Callable[[], None], *, in_adapters: bool) -> Parameters:
    """Counts the parameters, before and after `begin_step`, which may freeze some for that step."""

    def requiring_gradients() -> int:
        return sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)

    total, trainable = sum(parameter.numel() for parameter in network.parameters()), requiring_gradients()
    stacks = [weight for module in filter(is_experts, network.modules()) for weight in module.parameters(False)]
    in_experts = sum(weight.numel() for weight in stacks if not weight.requires_grad)
    begin_step()
    return Parameters(total, trainable, requiring_gradients(), in_adapters, in_experts)


def estimate(
    count: Parameters,
    backend: Backend,
    per_token: Footprint,
    *,
    cache_tokens: int,
    update_tokens: int,
    has_reference: bool,
    fast: bool,
    shards: int = 1,
) -> Estimate:
    """Estimates the memory that one process needs."""
    parts = 1 if count.in_adapters else shards
    trainable, active = (number * _FLOAT32 // parts for number in (count.trainable, count.active))
    copied = count.total - (count.frozen_in_experts if shards == 1 else 0)
    sampler_weights = copied * matmul_dtype(backend.device, backend.dtype).itemsize if fast else 0
    sampler_weights += count.total * backend.dtype.itemsize if shards > 1 else 0  # gathered
    update = active + update_tokens * per_token.activations + 3 * backend.logits_per_chunk * _FLOAT32
    if fast and backend.device.type == "cuda":
        # A chunk's logits are float32, and their gradient is not. The sampler's weights stay through the update.
        update = active + update_tokens * per_token.activations
        update += backend.logits_per_chunk * (_FLOAT32 + backend.dtype.itemsize)
        update += copied * backend.dtype.itemsize if cache_tokens else 0
    return Estimate(
        weights=(count.total - count.trainable) * backend.dtype.itemsize // shards + trainable,
        training_state=2 * active + (trainable if has_reference else 0),  # Adam's two moments, and the shadow
        sampling=sampler_weights + cache_tokens * per_token.cache,
        update=update,
    )


def footprint(architecture: Any, backend: Backend, *, fast: bool, recompute: bool) -> Footprint:
    text = architecture.get_text_config()
    layers, width = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1024)
    inner = _first_number(text, "intermediate_size", default=4 * width)
    if top_k := _first_number(text, "num_experts_per_tok", default=0):
        inner = top_k * _first_number(text, "moe_intermediate_size", default=inner)
        inner += _first_number(text, "shared_expert_intermediate_size", default=0)
    heads = _first_number(text, "num_attention_heads", default=1)
    key_width = _first_number(text, "num_key_value_heads", default=heads)
    key_width *= _first_number(text, "head_dim", default=width // heads)
    # Kept by a layer for the backward pass: the projections' inputs and outputs, and each norm's in float32.
    layer = (4 * width + 2 * key_width + 4 * inner) * backend.dtype.itemsize + 4 * width * _FLOAT32
    activations = layer + layers * width * backend.dtype.itemsize if recompute else layers * layer
    if fast and backend.device.type == "cuda":
        # A fused layer keeps two sums and their norms, qkv before and after its norm, the attention and the MLP's
        # three. The backward pass needs about one layer more.
        query_width = heads * _first_number(text, "head_dim", default=width // heads)
        layer = (4 * width + 3 * query_width + 4 * key_width + 3 * inner) * backend.dtype.itemsize
        activations = 2 * layer + layers * 2 * width * backend.dtype.itemsize if recompute else (layers + 1) * layer
    logits = 0 if fast else 3 * text.vocab_size * _FLOAT32
    recurrent = sum(kind in RECURRENT_LAYER_TYPES for kind in getattr(text, "layer_types", None) or ()) * fast
    cache = 2 * (layers - recurrent) * key_width * matmul_dtype(backend.device, backend.dtype).itemsize
    return Footprint(cache, activations + logits, recurrent and recurrent * _state_size(text) * _FLOAT32)


def _state_size(text: Any) -> int:
    """Returns how many numbers a recurrent layer carries: a convolution's inputs, and any delta rule's matrices."""
    if not hasattr(text, "linear_key_head_dim"):
        return int((text.conv_L_cache - 1) * text.hidden_size)
    values = text.linear_num_value_heads * text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim + values
    return int((text.linear_conv_kernel_dim - 1) * channels + text.linear_key_head_dim * values)


@dataclass(frozen=True)
class Budgets:
    """The defaults of the settings that trade memory for speed.

    They follow from total memory, never from free memory, which would make two runs of one config differ.
    """

    recompute: bool
    micro_batch_tokens: int
    cache_gb: float
    max_batch: int


def main_memory_budgets(architecture: Any, backend: Backend, *, fast: bool, recompute: bool | None) -> Budgets:
    """Gives the update and the cache a quarter of the memory each at most, since other programs need it too."""
    per_token = footprint(architecture, backend, fast=fast, recompute=bool(recompute))
    quarter, on_cpu = backend.memory()[1] // 4, backend.device.type == "cpu"
    tokens = _micro_batch(quarter // per_token.activations, most=1536 if on_cpu else 16384)
    return Budgets(bool(recompute), tokens, round(min(quarter / GB, 2.0) if on_cpu else quarter / GB, 1), 256)


def gpu_budgets(
    architecture: Any,
    backend: Backend,
    fixed: Estimate,
    *,
    fast: bool,
    recompute: bool | None,
    longest: int,
    passes: int,
    sharded: bool,
    trains_head: bool,
) -> Budgets:
    """Gives the update and the cache, in turn, all that the card has beside the `fixed` needs.

    Layers are recomputed only if the `longest` sequence, or a micro-batch large enough to keep the card busy, would
    not fit otherwise. `passes` is how many networks hold activations at once.
    """
    total = backend.memory()[1]
    room = int(total * (_USABLE_SHARE_IF_SHARDED if sharded else _USABLE_SHARE)) - fixed.weights - fixed.training_state
    # The sampler's recurrent states stay on the card through the update. They may take an eighth of the room.
    max_batch, state = (
        1024 if total >= 38 * GB else 256,
        footprint(architecture, backend, fast=fast, recompute=True).state,
    )
    if state:
        max_batch = max(8, min(max_batch, room // 8 // state // 8 * 8))
        room -= max_batch * state

    text = architecture.get_text_config()
    # A head that trains needs a narrow copy, the sum of its chunks' gradients, and one chunk's gradient.
    head = text.vocab_size * getattr(text, "hidden_size", 0) * (2 * _FLOAT32 + backend.dtype.itemsize) * trains_head

    def fitting(recomputing: bool) -> int:
        per_token = footprint(architecture, backend, fast=fast, recompute=recomputing)
        return int(room - fixed.update - head) // (passes * per_token.activations)

    if recompute is None:
        recompute = fitting(False) < max(longest, 1024)
    prefill = PREFILL_TOKENS * footprint(architecture, backend, fast=fast, recompute=True).activations // 2
    cache = room - fixed.sampling - prefill - max_batch * (2 * text.vocab_size * _FLOAT32 + state)
    # The plain path's cache grows by copying, and it computes a whole batch's prompts at once.
    cache_gb = max(0.5, round(cache / GB / (1 if fast else 3), 1))
    return Budgets(recompute, _micro_batch(fitting(recompute), most=16384), cache_gb, max_batch)


def _micro_batch(fitting: int, most: int) -> int:
    """Rounds the tokens that fit down to a multiple of 256. More than `most` would multiply no faster."""
    return max(256, min(most, fitting // 256 * 256))


def _first_number(config: Any, name: str, default: int) -> int:
    """Returns a size from the config. Some families leave it out, and some give one for each layer."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return max(_first_number(layer, name, default) for layer in config.per_layer_config)
    value = getattr(config, name, None) or default
    return int(max(value) if isinstance(value, list | tuple) else value)
