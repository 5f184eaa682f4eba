"""What a run will need in memory, from the model's config alone, and the budgets that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from etude.model.backend import Backend, product_dtype
from etude.model.logprobs import LOGITS_PER_CHUNK

GB = 2**30
_FLOAT32 = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes for each token."""

    cache: int
    activations: int


@dataclass(frozen=True)
class Parameters:
    total: int
    trainable: int
    active: int
    """Trainable in any one step."""
    in_adapters: bool
    """Whether that is where the trainable ones are. Adapters are never sharded."""


@dataclass(frozen=True)
class Estimate:
    """Bytes. Sampling and the update take turns."""

    weights: int
    training_state: int
    sampling: int
    update: int

    @property
    def peak(self) -> int:
        return self.weights + self.training_state + max(self.sampling, self.update)


def count_parameters(network: Any, begin_step: Callable[[], None], *, in_adapters: bool) -> Parameters:
    """`begin_step` may rest some of the trainable weights."""

    def requiring_gradients() -> int:
        return sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)

    total, trainable = sum(parameter.numel() for parameter in network.parameters()), requiring_gradients()
    begin_step()
    return Parameters(total, trainable, requiring_gradients(), in_adapters)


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
    """For one process."""
    parts = 1 if count.in_adapters else shards
    trainable, active = (number * _FLOAT32 // parts for number in (count.trainable, count.active))
    sampler_weights = count.total * product_dtype(backend.device, backend.dtype).itemsize if fast else 0
    sampler_weights += count.total * backend.dtype.itemsize if shards > 1 else 0  # gathered
    return Estimate(
        weights=(count.total - count.trainable) * backend.dtype.itemsize // shards + trainable,
        training_state=2 * active + (trainable if has_reference else 0),  # Adam's two moments, and the shadow
        sampling=sampler_weights + cache_tokens * per_token.cache,
        update=active + update_tokens * per_token.activations + 3 * LOGITS_PER_CHUNK * _FLOAT32,
    )


def footprint(architecture: Any, backend: Backend, *, fast: bool, recompute: bool) -> Footprint:
    text = architecture.get_text_config()
    layers, width = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1024)
    inner = _first_number(text, "intermediate_size", default=4 * width)
    heads = _first_number(text, "num_attention_heads", default=1)
    key_width = _first_number(text, "num_key_value_heads", default=heads)
    key_width *= _first_number(text, "head_dim", default=width // heads)
    # Kept by a layer for the backward pass: the projections' inputs and outputs, and each norm's in float32.
    layer = (4 * width + 2 * key_width + 4 * inner) * backend.dtype.itemsize + 4 * width * _FLOAT32
    activations = layer + layers * width * backend.dtype.itemsize if recompute else layers * layer
    logits = 0 if fast else 3 * text.vocab_size * _FLOAT32
    cache = 2 * layers * key_width * product_dtype(backend.device, backend.dtype).itemsize
    return Footprint(cache, activations + logits)


def default_micro_batch_tokens(per_token: Footprint, backend: Backend) -> int:
    """From total memory, never free memory, which would make two runs of one config differ."""
    enough = 1536 if backend.device.type == "cpu" else 16384  # more rows than this multiply no faster
    return max(256, min(enough, backend.memory()[1] // 4 // per_token.activations // 256 * 256))


def default_cache_gb(backend: Backend) -> float:
    quarter = backend.memory()[1] / 4 / GB
    return round(min(quarter, 2.0) if backend.device.type == "cpu" else quarter, 1)


def _first_number(config: Any, name: str, default: int) -> int:
    """Some architectures leave a size out, and some give one for each layer."""
    value = getattr(config, name, None) or default
    return int(max(value) if isinstance(value, list | tuple) else value)
